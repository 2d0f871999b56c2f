import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import run_python


@pytest.mark.cpu_only
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_two_processes_match_one_whatever_each_ranks_padding(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    def rank(number):
        env = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
        return run_python("-m", "tests.stacks.fsdp_worker", number, tmp_path / "store", timeout=180, **env)

    with ThreadPoolExecutor(2) as pool:
        assert all("matched" in output for output in pool.map(rank, range(2)))
