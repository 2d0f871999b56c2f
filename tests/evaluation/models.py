"""Tiny generators with a word-level tokenizer, and the oracle: generate() on one row at a time."""

import functools
import random

import tokenizers
import torch
import transformers

from safeops._core.calls import transformers_version
from tests.support import DEVICE

WORDS = ["<pad>", "</s>", "<unk>", *(f"w{n}" for n in range(27))]
TOKENS = {"vocab_size": len(WORDS), "eos_token_id": 1, "bos_token_id": 1}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.5,
}
FAMILIES = {
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
            "initializer_factor": 3.0,
        },
    ),
    "bart": (
        "BartForConditionalGeneration",
        {
            **BART,
            "pad_token_id": 0,
            "decoder_start_token_id": 1,
            "forced_eos_token_id": 1,
            "max_position_embeddings": 40,
        },
    ),
    "gpt2": ("GPT2LMHeadModel", {**SMALL, "n_positions": 40}),
    "llama": ("LlamaForCausalLM", {**SMALL, "intermediate_size": 32, "max_position_embeddings": 40}),
    "bloom": ("BloomForCausalLM", SMALL),
}


def build(family="t5", seed=0, **changes):
    name, settings = FAMILIES[family]
    torch.manual_seed(seed)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**TOKENS, **settings | changes)).to(DEVICE).eval()
    if transformers_version() < (4, 34):  # Else generate() discards every edit to the generation config.
        model.generation_config._from_model_config = False
    return model


def tokenizer(pad=False):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["</s>", "<pad>"][: 1 + pad])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", **({"pad_token": "<pad>"} if pad else {})
    )


def chat_tokenizer():
    """w0, w1 and w2 open the system's, the user's and the assistant's turns."""
    words = tokenizer(pad=True)
    words.chat_template = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no such role') }}{% endif %}"
        "{{ {'system': 'w0', 'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}w2 {{ extra }}{% endif %}"
    )
    return words


@functools.cache
def sentences(count=14, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[3:], k=rng.randint(1, 7))) for _ in range(count)]


def alone(model, texts, pad=False, **options):
    words, results = tokenizer(pad), []
    for text in texts:
        ids = words(text, return_tensors="pt")["input_ids"].to(DEVICE)
        out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
        results.append(
            words.decode(out[1 if model.config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)
        )
    return results


def watch_batches(model, before=lambda ids, mask: None):
    """The size of each batch that a T5 encodes. `before` may raise in its place."""
    sizes = []

    def hook(_, args, kwargs):
        before(kwargs["input_ids"], kwargs["attention_mask"])
        sizes.append(len(kwargs["input_ids"]))

    model.encoder.register_forward_pre_hook(hook, with_kwargs=True)
    return sizes
