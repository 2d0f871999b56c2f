import copy
import math
import pickle

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from safeops import InputError, UnsupportedError
from safeops.rope import RotaryEmbedding
from tests.support import DEVICE, tensor

TRAINED, DIM, BASE = 4096, 32, 50000.0
ORIGINAL = {"original_max_position_embeddings": TRAINED}
SHORT, LONG = [1 + n / 40 for n in range(16)], [1.0 + n for n in range(16)]
SCALINGS = {
    "default": None,
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "yarn": {"rope_type": "yarn", "factor": 32.0, **ORIGINAL},
    "yarn tuned": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 16.0,
        "beta_slow": 2.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        **ORIGINAL,
    },
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "longrope": {
        "rope_type": "longrope",
        "factor": 32.0,
        "short_factor": SHORT,
        "long_factor": LONG,
        **ORIGINAL,
    },
}
X = torch.zeros(1, device=DEVICE)


def settings(kind):
    longest = TRAINED if kind == "dynamic" else 32 * TRAINED
    sizes = {"hidden_size": 4 * DIM, "num_attention_heads": 4, "max_position_embeddings": longest}
    extra = ORIGINAL if kind == "longrope" else {}
    return {**sizes, **extra, "rope_theta": BASE, "rope_scaling": copy.deepcopy(SCALINGS[kind])}


def positions(last):
    return torch.linspace(0, last, 257, device=DEVICE).long()[None]


def exact(kind, length):
    """Frequencies and amplitude from the papers' formulas, in Python floats."""
    given, base = SCALINGS[kind] or {}, BASE
    factor = given.get("factor")
    if kind == "dynamic" and length > TRAINED:
        base *= (factor * length / TRAINED - factor + 1) ** (DIM / (DIM - 2))
    plain = [base ** (-2 * pair / DIM) for pair in range(DIM // 2)]
    if kind == "linear":
        return [f / factor for f in plain], 1
    if kind == "longrope":
        factors = LONG if length > TRAINED else SHORT
        return [f / s for f, s in zip(plain, factors, strict=True)], math.sqrt(1 + math.log(32) / math.log(TRAINED))
    if kind == "llama3":
        kept, amplitude = [(TRAINED * f / math.tau - 1) / 3 for f in plain], 1
    elif kind.startswith("yarn"):
        fast, slow = (
            DIM * math.log(TRAINED / (math.tau * turns)) / (2 * math.log(base))
            for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
        )
        kept = [(math.ceil(slow) - pair) / (math.ceil(slow) - math.floor(fast)) for pair in range(DIM // 2)]
        amplitude = (1 + 0.1 * math.log(factor)) / (1 + 0.1 * given.get("mscale_all_dim", 0) * math.log(factor))
    else:
        return plain, 1
    kept = [min(max(share, 0), 1) for share in kept]
    return [f * share + f / factor * (1 - share) for f, share in zip(plain, kept, strict=True)], amplitude


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("last", [TRAINED - 1, TRAINED, 131072])
def test_against_float64(kind, last):
    ids, (frequencies, amplitude) = positions(last), exact(kind, last + 1)
    angles = ids[..., None] * tensor(frequencies * 2, torch.float64)
    cos, sin = RotaryEmbedding.from_config(settings(kind))(X, ids)
    # A frequency and its product each round a few times in float32, so the error grows with the angle.
    allowed = amplitude * 4 * torch.finfo(torch.float32).eps * (angles + 1)
    assert ((cos - amplitude * angles.cos()).abs() <= allowed).all()
    assert ((sin - amplitude * angles.sin()).abs() <= allowed).all()


@pytest.mark.skipif(transformers.__version__ < "4.53", reason="needs the module that takes a config")
@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("last", [TRAINED - 1, TRAINED, 131072])
def test_against_transformers(kind, last):
    config, ids = transformers.LlamaConfig(**settings(kind)), positions(last)
    expected = LlamaRotaryEmbedding(config).to(DEVICE)(X, ids)
    # Ours are made on the CPU, whose pow may round the other way from a GPU's.
    tolerance = 1e-6 if DEVICE.type == "cpu" else last * 2**-21
    for source in (config, config.to_dict()):
        torch.testing.assert_close(RotaryEmbedding.from_config(source)(X, ids), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "config",
    [
        {"head_dim": 16, "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2}},
        {
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "linear",
                "factor": 2,
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.25,
            },
        },
        {
            "hidden_size": 64,
            "num_attention_heads": 2,
            "rotary_pct": 0.5,
            "rotary_emb_base": 500,
            "rope_scaling": {"type": "linear", "factor": 2},
        },
        {
            "head_dim": 16,
            "rope_parameters": {
                "full": {"rope_type": "linear", "factor": 2, "rope_theta": 500.0},
                "local": {},
            },
        },
    ],
)
def test_config_spellings(config):
    expected = RotaryEmbedding(16, base=500).inv_freq / 2
    assert torch.equal(RotaryEmbedding.from_config(config, layer_type="full").inv_freq, expected)


def test_families_with_keys_of_their_own():
    gemma = {"head_dim": 8, "rope_theta": 1e6, "rope_local_base_freq": 500, "rope_scaling": SCALINGS["linear"]}
    deepseek = {"hidden_size": 7168, "num_attention_heads": 128, "qk_rope_head_dim": 8, "rope_theta": 500}
    for config in (gemma, deepseek):
        rope = RotaryEmbedding.from_config(config, layer_type="sliding_attention")
        assert torch.equal(rope.inv_freq, RotaryEmbedding(8, base=500).inv_freq)
    with pytest.raises(InputError, match="layer_type"):
        RotaryEmbedding.from_config(gemma)


def test_interleaved_repeats_each_angle_for_neighbours():
    halves, neighbours = (RotaryEmbedding(8, interleaved=flag)(X, positions(300))[1] for flag in (False, True))
    assert torch.equal(neighbours, halves[..., :4].repeat_interleave(2, -1))


def test_frequencies_survive_casts_autocast_copies_and_the_meta_device():
    ids = positions(131072)
    expected = RotaryEmbedding.from_config(settings("yarn"))(X, ids)
    with torch.device("meta"):
        rope = RotaryEmbedding.from_config(settings("yarn"))
    rope = pickle.loads(pickle.dumps(rope.to_empty(device=DEVICE).half().to(torch.bfloat16)))
    rope.inv_freq.zero_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(rope(X, ids), expected, rtol=0, atol=0)
    assert rope(X.half(), ids)[0].dtype == torch.float16
    assert rope.state_dict() == {}


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_row_depends_on_no_earlier_call_no_batch_mate_and_no_padding(kind):
    rope, ids, huge = RotaryEmbedding.from_config(settings(kind)), positions(5000), positions(10**6)
    expected = rope(X, ids)[0]
    assert torch.equal(rope(X, torch.cat((ids, huge)))[0][:1], expected)
    assert torch.equal(rope(X, ids)[0], expected)
    padded = torch.cat((huge[:, -1:], ids), 1)
    assert torch.equal(rope(X, padded, mask=padded < 10**6)[0][:, 1:], expected)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dim": 7}, InputError),
        ({"base": 0}, InputError),
        ({"max_positions": 0}, InputError),
        ({"on_invalid_position": "wrap"}, InputError),
        ({"scaling": {"type": "linear"}}, InputError),
        ({"scaling": {"type": "dynamic", "factor": 2}}, InputError),
        ({"scaling": SCALINGS["longrope"]}, InputError),
        ({"scaling": {"type": "mrope"}}, UnsupportedError),
    ],
)
def test_bad_settings(options, error):
    with pytest.raises(error):
        RotaryEmbedding(**{"dim": 8} | options)
