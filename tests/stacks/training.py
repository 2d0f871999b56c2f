"""Rows, arguments and a tokenizer for real trainers, and the comparison with a stock run."""

import pytest
import transformers

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import VOCABULARY, build
from tests.support import assert_near

ROWS = [[1 + (7 * row + 3 * n) % (VOCABULARY - 2) for n in range(3 + row * 5 % 11)] for row in range(16)]


def arguments(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_steps": 2,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **changes,
    }


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pad, eos = (tokenizers.AddedToken(str(n), single_word=True, special=True) for n in (0, VOCABULARY - 1))
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=pad, eos_token=eos, model_input_names=names
    )


def assert_same_training(train, patched_options=None, **patch):
    start, stock, patched = build(), build(), patch_flash_attn(build(), **patch)
    expected, actual = train(stock), train(patched, **(patched_options or {}))
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert_same_steps(start, stock, patched)
    assert (patch_info(stock).path, patch_info(patched).path) == (None, "whole_stack")


def assert_same_steps(start, stock, patched):
    for (name, before), theirs, ours in zip(
        start.named_parameters(), stock.parameters(), patched.parameters(), strict=True
    ):
        assert (theirs != before).any()
        assert_near(ours - before, theirs - before, 1e-3, name)
