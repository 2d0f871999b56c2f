import pytest
import torch

from tests.support import run_ranks


@pytest.mark.cpu_only
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_two_processes_match_one_whatever_each_ranks_padding(tmp_path):
    assert all("matched" in output for output in run_ranks("tests.stacks.fsdp_worker", 2, tmp_path))
