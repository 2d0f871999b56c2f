"""Our own loop: sampling, stop strings and penalties in batches, its cache, and what it costs on a GPU."""

import functools

import numpy as np
import pytest
import torch
import transformers

from safeops import InputError
from safeops._core.calls import transformers_version
from safeops._core.seeding import seeded
from safeops.evaluation import _matmul as matmul
from safeops.evaluation import evaluate
from safeops.evaluation.decode import _noise
from safeops.llama import patch_flash_attn
from tests.evaluation.models import SMALL, TOKENS, alone, build, sentences, tokenizer
from tests.support import DEVICE, allocations
from tools import simcuda

TEXTS = sentences()


def run(model, texts=TEXTS, **options):
    return evaluate(model, tokenizer(), texts, progress=False, **options)


def batch_sizes(model):
    sizes = []

    def hook(_, args, kwargs):
        sizes.append(len(kwargs.get("decoder_input_ids", kwargs.get("input_ids"))))

    model.register_forward_pre_hook(hook, with_kwargs=True)
    return sizes


def row_seed(row):
    """Stored folders depend on this stream."""
    return int(np.random.SeedSequence((0, row)).generate_state(1)[0])


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 4.0, "top_p": 0.8, "top_k": 9, "repetition_penalty": 1.5},
        {"temperature": 3.0, "top_k": None, "typical_p": 0.7, "min_length": 7, "no_repeat_ngram_size": 2},
        {"temperature": 3.0, "eta_cutoff": 0.05, "forced_bos_token_id": 4, "begin_suppress_tokens": [5, 6, 7]},
    ],
    ids="+".join,
)
def test_a_batch_samples_what_generate_samples_for_each_row_alone(family, options, monkeypatch):
    monkeypatch.setattr(_noise, "default", lambda device: _noise.GENERATORS)  # As on a CPU.
    model, options, expected = build(family), {"do_sample": True, "max_new_tokens": 7, **options}, []
    for row, text in enumerate(TEXTS):
        with seeded(row_seed(row), [DEVICE]):
            expected += alone(model, [text], **options)
    sizes = batch_sizes(model)
    assert run(model, **options).predictions == expected
    assert sizes[0] == len(TEXTS)
    assert run(model, token_budget=50, **options).predictions == expected


def test_top_k_keeps_its_ties():
    model = build("llama")
    model.lm_head.weight.data.zero_()
    texts = run(model, do_sample=True, top_k=2, max_new_tokens=9).predictions
    assert len({word for text in texts for word in text.split()}) > 15


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words_ids": [[5], [6, 7], [0, 9]], "sequence_bias": {(8, 9): 9.0}},
        {"min_new_tokens": 3, "eos_token_id": list(range(1, 20))},
        {"forced_eos_token_id": 2, "suppress_tokens": [3, 4], "renormalize_logits": True},
        {"exponential_decay_length_penalty": (2, 1.7)},
    ],
    ids="+".join,
)
def test_other_processors_see_no_padding(options):
    model = build("llama")
    expected, sizes = alone(model, TEXTS, max_length=12, **options), batch_sizes(model)
    assert run(model, max_length=12, **options).predictions == expected
    assert sizes[0] == len(TEXTS) or transformers_version() < (4, 32)


@pytest.mark.parametrize("family", ["t5", "llama", "bloom"])
def test_a_stop_string_ends_its_row_and_is_cut(family):
    model = build(family)
    model.generation_config.eos_token_id = None
    whole = alone(model, TEXTS, max_new_tokens=9)
    stops = [" ".join(max(whole, key=len).split()[1:3]), "never"]
    sizes = batch_sizes(model)
    result = run(model, max_new_tokens=9, stop_strings=stops)
    assert result.predictions == [own.partition(stops[0])[0] for own in whole]
    assert result.hit_limit == [stops[0] not in own for own in whole] != [True] * len(TEXTS)
    assert max(sizes) > 1
    sizes.clear()
    run(model, [TEXTS[whole.index(max(whole, key=len))]], max_new_tokens=9, stop_strings=stops)
    assert len(sizes) < 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_sample": True, "temperature": 0.0}, "refuses this temperature"),
        ({"repetition_penalty": -1.0}, "refuses this repetition_penalty"),
        ({"early_stopping": "soon"}, "refuses these options"),
        ({"stop_strings": ["w1", ""]}, "none of them empty"),
        ({"generation_config": "folder"}, "Pass a transformers.GenerationConfig"),
        ({"postprocess": "strip"}, "function from text to text"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run(build("llama"), **options)


def test_an_option_on_the_models_config_is_honoured_or_refused():
    model = build("bart")
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    model.config.forced_bos_token_id = 9
    if transformers_version() >= (5, 0):
        with pytest.raises(InputError, match="modified the pretrained model configuration"):
            run(model, max_new_tokens=3)
    else:
        assert all(text.startswith("w6") for text in run(model, max_new_tokens=3).predictions)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}, {"repetition_penalty": 1.2}], ids=str)
def test_nan_logits_name_their_row(options):
    model = build("llama")
    model.model.embed_tokens.weight.data[2] = torch.nan
    with pytest.raises(InputError, match="logits for row 2 are NaN"):
        run(model, ["w1", "w2 w3", "w4 unknown", "w5"], max_new_tokens=1, **options)


def test_a_nan_loss_names_its_row_and_keeps_the_predictions():
    model = build("llama")
    model.model.embed_tokens.weight.data[2] = torch.nan
    with pytest.raises(InputError, match="logits for row 1 are NaN") as caught:
        run(model, ["w1", "w2"], references=["w3", "unknown"], metrics="loss", max_new_tokens=1)
    assert list(caught.value.predictions.values()) == alone(model, ["w1", "w2"], max_new_tokens=1)


def mistral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
    config = transformers.MistralConfig(
        **TOKENS, **sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=9
    )
    return transformers.MistralForCausalLM(config).to(DEVICE).eval()


LONG = {
    "t5": lambda: build("t5"),
    "bart": lambda: build("bart", max_position_embeddings=300),
    "llama": lambda: build("llama", max_position_embeddings=300),
    "patched": lambda: patch_flash_attn(build("llama", max_position_embeddings=300)),
    "window": mistral,
}


@pytest.mark.parametrize("name", LONG)
def test_a_prefill_in_parts_and_a_cache_that_grows_and_loses_rows(name):
    if name == "window" and transformers_version() < (4, 48):
        pytest.skip("needs a sliding window in SDPA")
    model, texts = LONG[name](), [" ".join(sentences(50, seed=n)[: 1 + 8 * n]) for n in range(7)]
    options = {"max_new_tokens": 40, "min_new_tokens": 2, "eos_token_id": 6, "repetition_penalty": 1.3}
    assert run(model, texts, **options).predictions == alone(model, texts, **options)


@pytest.mark.cpu_only
@pytest.mark.skipif(transformers_version() < (4, 56), reason="needs caches that are made of layers")
def test_a_step_copies_no_cache():
    model, large = build("llama", max_position_embeddings=300, head_dim=64), []
    for count in (1, 21):
        with allocations() as sizes:
            run(model, ["w1 " * 200] * 2, max_new_tokens=count, eos_token_id=None)
        large.append(sum(size > 2 * 200 * 128 * 4 for size in sizes))
    assert large[1] == large[0]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("family", "sizes"), [("t5", {"d_model": 256, "d_ff": 256}), ("gpt2", {"hidden_size": 128})])
def test_packed_weights_leave_the_model_as_it_is_even_while_it_runs(family, sizes, monkeypatch):
    if DEVICE.type != "cpu" or not matmul.torch_private.has_onednn_linear():
        pytest.skip("needs oneDNN")
    model, packed, pack = build(family, **sizes), [], matmul.torch_private.onednn_pack
    monkeypatch.setattr(matmul.backends, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul.torch_private, "onednn_pack", lambda weight: packed.append(id(weight)) or pack(weight))

    def state():
        return [
            (type(m), list(vars(m)), list(m.children()), list(map(id, m.parameters(False)))) for m in model.modules()
        ]

    expected, before, during = alone(model, TEXTS, max_new_tokens=4) * 6, state(), []
    last = model.decoder.final_layer_norm if family == "t5" else model.transformer.ln_f
    last.register_forward_hook(lambda *_: during.append(state() == before))
    assert run(model, TEXTS * 6, max_new_tokens=4).predictions == expected
    assert len(during) == sum(during) == 4
    assert len(packed) == (8 if family == "t5" else 4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_gets_its_own_module_beside_packed_weights(is_global, monkeypatch):
    monkeypatch.setattr(matmul.backends, "prefers_onednn", matmul.torch_private.has_onednn_linear)
    model = build("llama", hidden_size=256, num_hidden_layers=1)
    steered = model.model.layers[0].self_attn.o_proj
    register = torch.nn.modules.module.register_module_forward_hook if is_global else steered.register_forward_hook
    with register(lambda module, _, out: -out if module is steered else None):
        assert run(model, max_new_tokens=3).predictions == alone(model, TEXTS, max_new_tokens=3)


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner, self.config, self.generation_config = model, model.config, model.generation_config

    def forward(self, **inputs):
        return self.inner(**inputs)

    def generate(self, **inputs):
        return self.inner.generate(**inputs, suppress_tokens=list(range(15)))


class Subclass(transformers.LlamaForCausalLM):
    def _get_logits_processor(self, *args, **kwargs):
        return transformers.LogitsProcessorList([*super()._get_logits_processor(*args, **kwargs), lambda _, x: -x])


def with_replaced_step(model):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def shifted(input_ids, *args, **kwargs):
        return prepare((input_ids + 1) % 30, *args, **kwargs)

    model.prepare_inputs_for_generation = shifted
    return model


def with_activated_lora(model):
    if transformers_version() < (4, 56):
        pytest.skip("needs a transformers that a PEFT with activated LoRA runs on")
    peft = pytest.importorskip("peft", minversion="0.18")
    settings = {"init_lora_weights": False, "lora_alpha": 200, "target_modules": "all-linear"}
    start = tokenizer()(TEXTS[0])["input_ids"][:1]
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=start, **settings)
    return peft.get_peft_model(model, config).eval()


def with_own_cache(_):
    if transformers_version() < (4, 54):
        pytest.skip("needs MiniMax, and a transformers that says whose cache is its own")
    sizes = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 2, "block_size": 4}
    return transformers.MiniMaxForCausalLM(transformers.MiniMaxConfig(**TOKENS, **SMALL, **sizes)).to(DEVICE).eval()


@pytest.mark.parametrize(
    "change",
    [
        Wrapper,
        lambda model: Subclass(model.config).to(DEVICE).eval(),
        with_replaced_step,
        with_activated_lora,
        pytest.param(with_own_cache, marks=pytest.mark.cpu_only),
    ],
)
def test_a_model_that_generates_in_its_own_way(change):
    model, options = change(build("llama")), {"max_new_tokens": 4, "eos_token_id": [1, 5, 9, 20]}
    assert run(model, TEXTS[:6], **options).predictions == alone(model, TEXTS[:6], **options)


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrapper", ["patch", "lora"])
def test_packed_weights_under_the_patch_and_under_adapters(wrapper, monkeypatch):
    monkeypatch.setattr(matmul.backends, "prefers_onednn", matmul.torch_private.has_onednn_linear)
    model, texts = build("llama", hidden_size=256, num_hidden_layers=1), [" ".join([own] * 5) for own in TEXTS]
    if wrapper == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    expected = alone(model, texts, max_new_tokens=3)
    assert (
        run(patch_flash_attn(model) if wrapper == "patch" else model, texts, max_new_tokens=3).predictions == expected
    )


@pytest.mark.simulated
@pytest.mark.skipif(transformers_version() < (5, 0), reason="older releases wait inside the model")
@pytest.mark.parametrize("family", ["t5", "bart", "llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}], ids=str)
def test_on_a_gpu_no_token_makes_the_host_wait_and_cudnn_plans_nothing(family, options):
    model, syncs = build(family).bfloat16(), []
    for count in (17, 32):
        with simcuda.counting() as counts:
            run(model, max_new_tokens=count, eos_token_id=None, forced_eos_token_id=None, **options)
        syncs.append(counts.syncs)
        assert not counts.sdpa_problems.get("cudnn")
    assert syncs[0] == syncs[1]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.hub
@pytest.mark.cpu_only
@pytest.mark.skipif(transformers_version() < (4, 45), reason="needs this tokenizer's format and stop strings")
def test_a_real_chat_model_samples_and_stops_as_generate_does():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, words = (
        transformers.AutoModelForCausalLM.from_pretrained(name).float(),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    texts = ["Name a colour.", "What is the capital of Japan?", "Count to three.", "Say hello in French, please."]
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 10}
    stops, expected = ["ky", "!"], []
    for row, text in enumerate(texts):
        chat = [{"role": "user", "content": text}]
        ids = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        with seeded(row_seed(row), []):
            out = model.generate(**ids, **options)[0, ids["input_ids"].shape[1] :]
        expected.append(words.decode(out, skip_special_tokens=True))
    result = evaluate(model, words, texts, chat=True, stop_strings=stops, **options)
    assert result.predictions == [own.partition("ky")[0].partition("!")[0] for own in expected] != expected
