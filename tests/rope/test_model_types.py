"""`from_config` against each model type's own rotary code in the installed transformers."""

import copy
import importlib
import inspect
import re

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING

from safeops import InputError, UnsupportedError
from safeops.rope import RotaryEmbedding, _model_types, apply_rotary_pos_emb

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
IDS = torch.tensor([[0, 1, 2, 7, 40, 101]])
SIZES = {"hidden_size": 64, "num_attention_heads": 4}
REFUSED = frozenset().union(*_model_types.REFUSED.values())
INSTALLED = set(CONFIG_MAPPING.keys())
TURNED_ON = {name: {setting: value} for name, (setting, value, _) in _model_types.ROTATES_IF.items()}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# The module of a type whose modelling file has several.
MODULES = {
    "cohere_asr_v2_decoder": "CohereAsrV2RotaryEmbedding",
    "cohere_asr_v2_encoder": "CohereAsrV2EncoderRotaryEmbedding",
    "deepseek_ocr2_encoder": "DeepseekOcr2VisionRotaryEmbedding",
    "dots3_note_audio_encoder": "Dots3NoteAudioRotaryEmbedding",
    "evolla": "EvollaRotaryEmbedding",
    "qwen3_omni_moe_talker_code_predictor": "Qwen3OmniMoeRotaryEmbedding",
}

sweep = pytest.mark.skipif(VERSION < (4, 57), reason="needs rotary modules that take a config")


def skip_if_changed_later(name):
    """`from_config` follows the newest code."""
    if VERSION < (5, 27) and name in ("gpt_neox_japanese", "hy_v4", "minimax_m2"):
        pytest.skip("docs/reference/operations.md: from_config rotates this type as transformers 5.27 does")


def make_config(name, **settings):
    if name not in INSTALLED:
        pytest.skip("not in this transformers")
    try:
        return CONFIG_MAPPING[name](**TURNED_ON.get(name, {}) | copy.deepcopy(settings))
    except ImportError:
        pytest.skip("the config needs another package")


def modelling_file(config):
    try:
        return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    except ModuleNotFoundError:  # A type that borrows another's model.
        return inspect.getmodule(MODEL_MAPPING[type(config)])


def own_module(code, config):
    found = [name for name in vars(code) if name.endswith("RotaryEmbedding")]
    if config.model_type in MODULES:
        found = [name for name in found if name == MODULES[config.model_type]]
    elif len(found) > 1:
        found = [name for name in found if not re.search("(Vision|Audio)Rotary", name)]
    if VERSION < (5, 0) and len(found) != 1:
        pytest.skip("the type has no single rotary module here")
    (name,) = found
    return getattr(code, name)


def own_rotation(config, layer_type):
    """The width that the type's own code rotates, and a function that rotates a [1, H, S, width] tensor with it."""
    code, name = modelling_file(config), config.model_type
    if name in ("codegen", "gptj"):
        sin, cos = code.create_sinusoidal_positions(128, config.rotary_dim)[IDS].chunk(2, -1)
        return config.rotary_dim, lambda x: code.apply_rotary_pos_emb(x.transpose(1, 2), sin, cos).transpose(1, 2)
    if name == "roformer":
        width = config.hidden_size // config.num_attention_heads
        table = code.RoFormerSinusoidalPositionalEmbedding(128, width)
        if not hasattr(table, "create_weight"):
            pytest.skip("the table has another interface here")
        angles = table.create_weight()[IDS]
        return width, lambda x: code.RoFormerSelfAttention.apply_rotary_position_embeddings(angles, x, x)[0]
    if name == "clvp_encoder":
        angles = code.ClvpRotaryPositionalEmbedding(config)(torch.zeros(1, 128, 1))[0]
        return angles.shape[-1], lambda x: code.apply_rotary_pos_emb(x, x, x, angles.cos(), angles.sin(), IDS)[0]

    module = own_module(code, config)
    if "config" not in inspect.signature(module).parameters or (
        layer_type is None and name in _model_types.BY_LAYER_TYPE
    ):
        pytest.skip("the attention layer, not the module, reads the config here")
    module = module(config)
    takes = inspect.signature(module.forward).parameters
    if "position_ids" not in takes:
        pytest.skip("the module takes no position ids here")
    angles = module(torch.zeros(1), IDS, *([layer_type] if "layer_type" in takes else []))
    width = 2 * len(getattr(module, f"{layer_type}_inv_freq" if layer_type and "layer_type" in takes else "inv_freq"))
    if name == "llama4_text":
        return width, lambda x: code.apply_rotary_emb(*[x.transpose(1, 2)] * 2, angles)[0].transpose(1, 2)
    if name == "deepseek_v2":
        return width, lambda x: code.apply_rotary_emb(x, x, angles)[0]
    latent = "kv_lora_rank" in config.to_dict() and hasattr(code, "apply_rotary_pos_emb_interleave")
    interleaves = latent and getattr(config, "rope_interleave", True)
    rotate = code.apply_rotary_pos_emb_interleave if interleaves else code.apply_rotary_pos_emb
    if "x" in inspect.signature(rotate).parameters:
        return width, lambda x: rotate(x, *angles)
    return width, lambda x: rotate(x, x, *angles)[0]


def same_scores(rope, width, rotate):
    """Scores and not channels, since some models reorder the channels of both q and k as they rotate."""
    q, k = torch.randn(2, 1, 2, IDS.shape[1], width, generator=torch.Generator().manual_seed(0))
    cos, sin = rope(q, IDS)
    if cos.shape[-1] != width:
        return False
    ours = apply_rotary_pos_emb(q, k, cos, sin, interleaved=rope.interleaved, backend="reference")
    # A float32 angle near 100 is off by 1e-5, and a score sums hundreds of products. A wrong pairing is off by 10.
    return torch.allclose(ours[0] @ ours[1].mT, rotate(q) @ rotate(k).mT, rtol=0, atol=1e-3)


def layer_types(config):
    rope = config.to_dict().get("rope_parameters") or {}
    return [kind for kind, value in rope.items() if isinstance(value, dict) and kind in config.layer_types] or [None]


def assert_matches(config):
    skip_if_changed_later(config.model_type)
    for layer_type in layer_types(config):
        expected = own_rotation(config, layer_type)
        if layer_type and config.rope_parameters[layer_type]["rope_type"] == "proportional":
            with pytest.raises(UnsupportedError, match="proportional"):
                RotaryEmbedding.from_config(config, layer_type=layer_type)
            continue
        for source in (config, config.to_dict()):
            assert same_scores(RotaryEmbedding.from_config(source, layer_type=layer_type), *expected), layer_type


@sweep
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(_model_types.SERVED))
def test_a_served_type_gives_the_scores_of_its_own_code(name):
    config = make_config(name)
    if name in ("glm4_moe", "param2moe") and not getattr(config, "head_dim", None):
        config.head_dim = 128  # The default sizes give an odd width.
    assert_matches(config)
    if VERSION >= (5, 0) and (rope := config.to_dict().get("rope_parameters")):
        # Settings that are not the defaults, which a type must follow or pass over as its own code does.
        for settings in (rope[kind] if kind else rope for kind in layer_types(config)):
            settings["rope_theta"] = 777.0
            if name not in _model_types.LATENT and settings["rope_type"] == "default":
                settings["partial_rotary_factor"] = 0.25 if name not in ("moonshine", "moonshine_streaming") else 0.5
        config.rope_parameters = rope
        if hasattr(config, "layer_rope_theta"):
            config.layer_rope_theta = [777.0] * config.num_hidden_layers
        assert_matches(config)


@pytest.mark.slow
@pytest.mark.skipif(VERSION < (5, 0), reason="the defaults are those of transformers 5")
@pytest.mark.parametrize("name", sorted(_model_types.SERVED))
def test_a_dict_that_leaves_a_setting_out_gives_the_types_default_or_raises(name):
    config = make_config(name)
    whole = config.to_dict()
    for left_out in ("rope_parameters", "rope_theta", "partial_rotary_factor"), ("head_dim", "qk_rope_head_dim"):
        partial = {key: value for key, value in whole.items() if key not in left_out}
        for layer_type in layer_types(config):
            try:
                rope = RotaryEmbedding.from_config(partial, layer_type=layer_type)
            except (InputError, UnsupportedError):
                continue
            assert torch.equal(rope.inv_freq, RotaryEmbedding.from_config(whole, layer_type=layer_type).inv_freq)


@pytest.mark.slow
@pytest.mark.skipif(VERSION < (5, 0), reason="needs rope_parameters to find the rotary types")
def test_every_type_with_rope_settings_is_served_or_refused_for_a_reason():
    configs = (CONFIG_MAPPING[name] for name in INSTALLED)
    rotary = {config.model_type for config in configs if hasattr(config, "rope_parameters")}
    rotary.discard("fuyu")  # Some releases repeat there the settings of its text_config.
    assert len(rotary) > 100
    assert rotary - _model_types.SERVED - REFUSED == set()


@pytest.mark.slow
@sweep
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {"rope_interleave": False}) for name in sorted(_model_types.SWITCHED)],
        ("deepseek_v3", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("glm4", {"rope_scaling": YARN}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("hunyuan_v1_dense", {"head_dim": 16, "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
        ("minimax_m2", {"rotary_dim": 32}),
    ],
)
def test_a_switch_in_the_config_is_followed(name, settings):
    assert_matches(make_config(name, **settings))


@pytest.mark.slow
@sweep
def test_no_pairing_fits_the_type_that_turns_the_other_way():
    width, rotate = own_rotation(make_config("nanochat"), None)
    assert not any(same_scores(RotaryEmbedding(width, interleaved=flag), width, rotate) for flag in (False, True))


def test_each_type_has_one_verdict():
    verdicts = [_model_types.HALVES, _model_types.INTERLEAVED, _model_types.SWITCHED, *_model_types.REFUSED.values()]
    assert sum(map(len, verdicts)) == len(_model_types.SERVED | REFUSED)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3"])
def test_the_patched_families_rotate_whole_heads_by_halves(name):
    config = make_config(name, **SIZES, num_key_value_heads=4, head_dim=16, rope_theta=500.0)
    for source in (config, config.to_dict()):
        rope = RotaryEmbedding.from_config(source)
        assert not rope.interleaved
        assert torch.equal(rope.inv_freq, RotaryEmbedding(16, base=500).inv_freq)


def test_glm4_pairs_neighbours_in_half_of_each_head():
    rope = RotaryEmbedding.from_config({"model_type": "glm4", "head_dim": 16, "partial_rotary_factor": 0.5})
    assert rope.interleaved
    assert len(rope.inv_freq) == 4


@pytest.mark.parametrize("interleaved", [False, True])
def test_an_unknown_type_needs_its_pairing_stated(interleaved):
    config = {"model_type": "my_remote_model", **SIZES}
    with pytest.raises(UnsupportedError, match="interleaved=True"):
        RotaryEmbedding.from_config(config)
    assert RotaryEmbedding.from_config(config, interleaved=interleaved).interleaved == interleaved


def test_a_stated_pairing_does_not_lift_a_known_refusal():
    for name in REFUSED:
        with pytest.raises(UnsupportedError, match="own position code"):
            RotaryEmbedding.from_config({"model_type": name, **SIZES}, interleaved=False)


@pytest.mark.parametrize(
    ("name", "settings", "layer_type", "message"),
    [
        ("bert", {}, None, "no rotary embedding"),
        ("llava", {"text_config": {}}, None, "text_config"),
        ("falcon", {"alibi": True}, None, "alibi=True"),
        ("esm", {}, None, "'absolute'"),
        ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}, None, "does not rotate"),
        ("cohere2", {"sliding_window": 8}, "full_attention", "does not rotate"),
        ("beam", {"rope_parameters": {"full": None, "sliding": {}}}, "full", "does not rotate"),
        ("llama4_text", {"layer_types": ["local", "full"], "no_rope_layers": [1, 0]}, "full", "no rotating layer"),
        ("phimoe", {"rope_theta": 500, "rope_scaling": YARN}, None, "amplitude"),
        ("granite_swa", {"num_hidden_layers": 2, "layer_rope_theta": [500, 900]}, None, "differ"),
        ("granite_swa", {"num_hidden_layers": 2, "layer_rope_theta": [0, 0]}, None, "no rotating layer"),
        (
            "molmo2_text",
            {"num_hidden_layers": 2, "rope_theta": 500, "rope_scaling": YARN, "rope_scaling_layers": [1]},
            None,
            "differ",
        ),
    ],
)
def test_a_config_that_no_module_matches_is_refused(name, settings, layer_type, message):
    with pytest.raises(UnsupportedError, match=message):
        RotaryEmbedding.from_config({"model_type": name, "head_dim": 16, **settings}, layer_type=layer_type)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modernbert", {"global_rope_theta": 900, "local_rope_theta": 500}),
        ("olmo3", {"rope_theta": 500, "rope_scaling": YARN}),
        ("granite_swa", {"layer_types": ["full_attention", "sliding_attention"], "layer_rope_theta": [900, 500]}),
        ("dbrx", {"attn_config": {"rope_theta": 500}}),
    ],
)
def test_a_familys_own_spelling_of_a_layers_settings(name, settings):
    config = {"model_type": name, "head_dim": 16, **settings}
    rope = RotaryEmbedding.from_config(config, layer_type="sliding_attention")
    assert torch.equal(rope.inv_freq, RotaryEmbedding(16, base=500).inv_freq)


def test_an_override_supplies_what_a_dict_leaves_out():
    config = {"model_type": "mixtral", **SIZES}
    with pytest.raises(InputError, match="leaves out rope_theta"):
        RotaryEmbedding.from_config(config)
    assert torch.equal(RotaryEmbedding.from_config(config, base=500).inv_freq, RotaryEmbedding(16, base=500).inv_freq)
