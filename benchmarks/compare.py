"""Building a workload's sides and comparing their results, which comes before any timing."""

import torch
import transformers

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.setting import CUDA, NotRun

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DISAGREES = "its result differs from that of safeops"


def build(name):
    """The step of each side that can run here, and why each other side cannot."""
    steps, not_run = {}, {}
    for side, make in WORKLOADS[name].sides.items():
        try:
            steps[side] = make()
        except NotRun as reason:
            not_run[side] = str(reason)
            if side == "safeops":  # There is nothing to compare the others with.
                break
    return steps, not_run


def agree(actual, expected):
    if isinstance(expected, str):
        return actual == expected
    tolerance = 1e-3 if expected.dtype == torch.float32 and not CUDA else 0.05
    return (actual - expected).float().norm() <= tolerance * expected.float().norm()


def drop_those_that_disagree(steps, not_run):
    ours = steps["safeops"]()
    for side in list(steps)[1:]:
        if not all(agree(*pair) for pair in zip(ours, steps[side](), strict=True)):
            del steps[side]
            not_run[side] = DISAGREES


def agreeing(name):
    """As `build`, after running each side once and leaving out those that disagree."""
    steps, not_run = build(name)
    if steps:
        drop_those_that_disagree(steps, not_run)
    return steps, not_run
