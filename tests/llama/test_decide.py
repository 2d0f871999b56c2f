"""`decide` is a pure function of facts, so a table says all that it does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from safeops.llama._state import Settings
from safeops.llama.call.decide import decide
from safeops.llama.call.values import Batch, HeadSurvey, Survey, Wanted
from safeops.llama.families.declared import BY_TYPE
from safeops.padding.internal import Mask

SURVEY = Survey(family=BY_TYPE["llama"], vocabulary=9, is_training=True, head=HeadSurvey())
WANTED = Wanted(gradients=True, loss=True)
BATCH = Batch.from_lengths([3, 2], ids=np.zeros((2, 3), dtype=int), labels={"labels": np.zeros((2, 3), dtype=int)})
SETTINGS = Settings(backend="auto", on_invalid_position="raise", fused_loss=False)
FREE_MASK = Mask(keys=BATCH.real, dense=torch.ones(2, 1, 3, 3), is_4d=True)
FAST, PADDED = "whole_stack", "per_layer"


def route(**facts):
    def changed(value):
        return replace(value, **{name: facts.pop(name) for name in list(facts) if name in vars(value)})

    inputs = changed(SURVEY), replace(changed(BATCH), wanted=changed(WANTED)), changed(SETTINGS)
    assert not facts
    return decide(*inputs)


# Facts; then the path, whether the layers keep their mask, and whether prefixes may be shared.
PATHS = [
    ({}, FAST, False, True),
    ({"cache": "by default"}, FAST, False, True),
    ({"cache": "by default", "is_training": False}, FAST, False, True),
    ({"cache": "by default", "gradients": False}, FAST, False, True),
    ({"cache": "by default", "pads_caches": False}, FAST, False, True),
    ({"cache": "by default", "gradients": False, "pads_caches": False}, PADDED, False, False),
    ({"cache": "asked", "gradients": False}, FAST, False, True),
    ({"cache": "empty"}, FAST, False, True),
    ({"cache": "empty", "gradients": False}, FAST, False, True),
    ({"cache": "empty", "pads_caches": False}, PADDED, False, False),
    ({"cache": "empty", "is_checkpointed": True}, PADDED, False, False),
    ({"cache": "asked"}, PADDED, False, False),
    ({"cache": "asked", "is_checkpointed": True}, FAST, False, True),
    ({"cache": "passed"}, PADDED, False, False),
    ({"attentions": True}, PADDED, False, False),
    ({"mask": FREE_MASK}, PADDED, False, False),
    ({"mask": replace(FREE_MASK, is_4d=False)}, PADDED, True, False),
    ({"family": BY_TYPE["qwen3_next"]}, PADDED, False, False),
    ({"needs_padding": "a hook"}, PADDED, False, False),
    ({"has_stock_loop": False}, PADDED, True, False),
    ({"mask_reader": "a hook"}, PADDED, True, False),
    ({"needs_its_masks": "images"}, PADDED, True, False),
    ({"output_recorder": "a wrapper"}, FAST, False, True),
    ({"output_recorder": "a wrapper", "router_logits": True}, PADDED, False, False),
    ({"hidden_states": True}, FAST, False, False),
    ({"hidden_states": True, "gradients": False}, FAST, False, True),
    ({"share_prefixes": False}, FAST, False, False),
    ({"has_embeddings": True}, FAST, False, False),
    ({"vocabulary": None}, FAST, False, True),
    ({"scales_by_length": True}, FAST, False, False),
    ({"causal": False}, FAST, False, False),
    ({"tells_copies_apart": "noise"}, FAST, False, False),
    ({"tells_copies_apart": "noise", "share_prefixes": "always"}, FAST, False, False),
    ({"dropout": "LoRA's"}, FAST, False, False),
    ({"dropout": "LoRA's", "share_prefixes": "always"}, FAST, False, True),
    ({"dropout": "LoRA's", "share_prefixes": "always", "cache": "empty", "gradients": False}, FAST, False, False),
]


@pytest.mark.parametrize(("facts", "path", "keeps_mask", "may_share"), PATHS, ids=[str(row[0])[:60] for row in PATHS])
def test_the_path(facts, path, keeps_mask, may_share):
    found = route(**facts)
    assert (found.path, found.keeps_mask, found.why_not_shared is None) == (path, keeps_mask, may_share)
    assert found.reason


WHOLE_ROWS = Mask(keys=np.ones((2, 3), dtype=bool))
STRATEGIES = [
    ({}, "real_tokens"),
    ({"mask": WHOLE_ROWS}, "padded"),
    ({"head": None}, "padded"),
    ({"named_columns": True}, "padded"),
    ({"head": HeadSurvey(needs_padding="a hook"), "fused_loss": True}, "padded"),
    ({"fused_loss": True}, "fused"),
    ({"fused_loss": True, "mask": WHOLE_ROWS}, "fused"),  # Or ranks with other batches would decide otherwise.
    ({"fused_loss": True, "cache": "asked"}, "fused"),
    ({"fused_loss": True, "loss": False}, "real_tokens"),
    ({"fused_loss": True, "head": HeadSurvey(cannot_fuse="a scale")}, "real_tokens"),
    ({"fused_loss": True, "has_stock_loop": False, "labels": {"labels": np.zeros((2, 2))}}, "real_tokens"),
]


@pytest.mark.parametrize(("facts", "strategy"), STRATEGIES, ids=[str(row[0])[:60] for row in STRATEGIES])
def test_what_the_head_is_given(facts, strategy):
    found = route(**facts)
    assert (found.strategy, found.why_unfused is None) == (strategy, strategy == "fused")


FILLINGS = [
    ({}, "never"),
    ({"cache": "by default"}, "if possible"),
    ({"cache": "by default", "pads_caches": False}, "never"),
    ({"cache": "by default", "is_checkpointed": True}, "never"),
    ({"cache": "by default", "is_checkpointed": True, "is_training": False}, "when read"),
    ({"cache": "by default", "gradients": False}, "when read"),
    ({"cache": "asked", "is_checkpointed": True, "gradients": False}, "at once"),
    ({"cache": "empty"}, "when read"),
    ({"cache": "empty", "gradients": False}, "at once"),
    ({"cache": "asked", "gradients": False}, "at once"),
    ({"cache": "asked", "gradients": False, "needs_padding": "a hook"}, "never"),
]


@pytest.mark.parametrize(("facts", "filling"), FILLINGS, ids=[str(row[0])[:60] for row in FILLINGS])
def test_when_unpadded_keys_are_put_in_a_cache(facts, filling):
    assert route(**facts).fills_cache == filling


@pytest.mark.parametrize(
    ("facts", "is_shared"),
    [
        ({}, True),
        ({"mask": WHOLE_ROWS}, True),
        ({"fused_loss": True}, False),
        ({"head": None}, False),
        ({"named_columns": True}, False),
        ({"head": HeadSurvey(needs_padding="a hook")}, False),
        ({"head": HeadSurvey(tells_copies_apart="Dropout")}, False),
    ],
)
def test_whether_copies_may_share_their_logits(facts, is_shared):
    assert route(**facts).shares_logits == is_shared
