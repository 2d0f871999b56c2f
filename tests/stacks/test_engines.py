"""Two real processes under DDP and FSDP2 ("torch"), and under ZeRO-2 and ZeRO-3 ("deepspeed")."""

import importlib.util

import pytest
import torch

from tests.llama.models import modern
from tests.support import run_ranks

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow, modern]
has_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
has_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
libraries = pytest.mark.parametrize(
    "library", [pytest.param("torch", marks=has_fsdp2), pytest.param("deepspeed", marks=has_deepspeed)]
)


@libraries
def test_two_processes_train_as_one_whatever_each_ranks_padding(library, tmp_path):
    assert all("matched" in output for output in run_ranks("tests.stacks.engines_worker", 2, tmp_path, library))


@libraries
def test_a_sharded_model_evaluates_when_ranks_finish_at_different_times(library, tmp_path):
    assert all("matched" in output for output in run_ranks("tests.stacks.evaluation_worker", 2, tmp_path, library))
