"""One of two ranks that have a launcher's environment, and no process group yet."""

import functools
import importlib.util
import os
import sys
import tempfile

import pytest
import torch

from safeops import InputError, SafeOpsError
from tests.evaluation.models import build, watch_batches
from tests.evaluation.test_folder import TEXTS, run

if __name__ == "__main__":
    rank, count, store, run_folder = int(sys.argv[1]), *sys.argv[2:]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # The default store would listen on every address.
    meeting = {"init_method": f"file://{store}", "rank": rank, "world_size": int(count)}
    torch.distributed.init_process_group = functools.partial(torch.distributed.init_process_group, **meeting)
    model = build()
    sizes = watch_batches(model)
    assert run(run_folder, model) == run(None, distributed=False)
    assert sum(sizes) == (1 + 6, 5)[rank]  # The first rank also tries the hook.
    for texts in (TEXTS, TEXTS[:1]):
        together, apart = (run(None, texts=texts, metrics="loss,wer", distributed=flag) for flag in (True, False))
        assert (together.predictions, together.scores) == (apart.predictions, pytest.approx(apart.scores, rel=1e-5))

    watch_batches(model, lambda *_: 1 / (1 - rank))
    with pytest.raises((SafeOpsError, ZeroDivisionError)[rank], match="division by zero"):
        run(None, model)
    with pytest.raises(InputError, match="different inputs"):
        run(None, texts=TEXTS[rank::2])

    if importlib.util.find_spec("accelerate"):
        from tests.evaluation.test_trainer import assert_evaluates_as_one_row_at_a_time

        with tempfile.TemporaryDirectory() as folder:
            assert_evaluates_as_one_row_at_a_time("t5", folder, use_cpu=True)
    print("matched")
