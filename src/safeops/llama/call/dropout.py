"""Dropout and shared prefixes: which dropout will run, and the offer to share across it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from safeops._core.torch_private import children
from safeops.attention.internal import Plan
from safeops.llama._state import Report
from safeops.llama.call.check import tokens_of
from safeops.llama.call.values import Batch, Call, Route, Survey


def running_children(module: Any) -> Iterable[nn.Module | None]:
    """Without the dropout of LoRA adapters that are disabled, merged or not active, as in a reference pass."""
    inner = children(module)
    if "lora_dropout" not in inner or not type(module).__module__.startswith("peft.tuners."):
        return inner.values()
    active = () if module.disable_adapters or module.merged else module.active_adapters
    running = [dropout for adapter, dropout in module.lora_dropout.items() if adapter in active]
    return [*(part for name, part in inner.items() if name != "lora_dropout"), *running]


def offer_if_it_pays(call: Call, survey: Survey, batch: Batch, route: Route) -> None:
    """Say once that "always" would pay. Only the first few calls are searched, since that takes host time."""
    base, report = call.module, call.patch.report
    if not is_only_obstacle(survey, route) or not (report.searches_left and batch.wanted.gradients):
        return
    assert batch.ids is not None
    report.searches_left -= 1
    plan = Plan(batch.mask, batch.splits, tokens_of(call.arguments).device, is_unpadded=True)
    if plan.share_prefixes(batch.ids, np.zeros_like(batch.ids), base.config.hidden_size, base.dtype) is None:
        offer(report, survey)


def is_only_obstacle(survey: Survey, route: Route) -> bool:
    return survey.dropout is not None and route.why_not_shared == survey.dropout


def offer(report: Report, survey: Survey) -> None:
    report.searches_left = 0
    report.warn_once(
        "dropout",
        f'Rows that begin alike are each computed in full: {survey.dropout}. Pass share_prefixes="always" to '
        "patch_flash_attn() to compute a prefix once, with one dropout draw for all its copies.",
    )
