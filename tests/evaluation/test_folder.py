import errno
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import transformers

from safeops import InputError, UnsupportedError
from safeops.evaluation import evaluate
from safeops.evaluation.data._rows import Row
from safeops.evaluation.run import _describe, _folder, _identity
from tests.evaluation.models import build, sentences, tokenizer, watch_batches
from tests.support import ROOT, run_ranks

TEXTS, REFERENCES = sentences(), sentences(seed=1)
FORMAT_1 = {
    "format_version": 1,
    "weights": "6acff5c972d9a6472078653fe826ca4910577160fda674fa813ce5dae9d892c4",
    "inputs": "0fb84472ffe2b1591c692c9d25d94d8c28050b69e42dfc3823eb373446684311",
    "generation_options": {"bos_token_id": 1, "decoder_start_token_id": 0, "eos_token_id": 1, "max_new_tokens": 5},
}
# What release 0.2.0 recorded for one LLaMA under each transformers.
LLAMA_DIGESTS = {
    "4.31": "20a996d65b06dede0b4576b0921b9de68ecfd5655075130d2b6489ee36760888",
    "4.57": "910b5f996dad4a0fc282fdcf6257d31b903e6d76603fe3031688a131aabd421f",
    "5.27": "b5c52fa594a51d225cddc404dbc8eb3ea9d2df3d55df590947df555590e11f54",
}


def run(folder, model=None, texts=TEXTS, references=REFERENCES, **changes):
    options = {"max_new_tokens": 5, "token_budget": 30, "metrics": "chrf,ter", "progress": False, **changes}
    return evaluate(model or build(), tokenizer(), texts, references[: len(texts)], output_dir=folder, **options)


def stored(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def assert_resumes(folder, missing):
    model = build()
    sizes = watch_batches(model)
    assert run(folder, model, token_budget=None) == run(None)
    assert sum(sizes) == 1 + missing  # One call shows that the hook only watches.


def test_what_a_run_stores(tmp_path):
    result = run(tmp_path, bootstrap=10)
    rows = sorted(stored(tmp_path), key=lambda row: row["index"])
    assert [(row["input"], row["prediction"]) for row in rows] == list(zip(TEXTS, result.predictions, strict=True))
    report = json.loads((tmp_path / "results.json").read_text())
    assert (report["format_version"], report["scores"], report["num_rows"]) == (2, result.scores, 14)
    assert report["settings"]["generation_options"]["max_new_tokens"] == 5
    assert {"safeops", "torch", "transformers"} <= report["versions"].keys()
    assert report["signatures"].keys() == report["intervals"].keys() == {"chrf", "ter"}


def test_a_folder_of_format_1_opens(tmp_path):
    """Written out, digests included, so that no change to the format or its digests passes unseen."""
    model = build()
    for parameter in model.parameters():
        parameter.data.fill_(0.25)
    (tmp_path / "run.json").write_text(json.dumps(FORMAT_1))
    (tmp_path / "predictions.jsonl").write_text(
        '{"index": 0, "input": "w1", "prediction": "kept", "hit_limit": true}\n'
    )
    result = run(tmp_path, model, ["w1"])
    assert (result.predictions, result.num_hit_limit) == (["kept"], 1)


def format_1_folder(folder, run, lines):
    (folder / "run.json").write_text(json.dumps(run))
    (folder / "predictions.jsonl").write_text("".join(json.dumps(line | {"hit_limit": False}) + "\n" for line in lines))


def constant(family, **changes):
    model = build(family, **changes)
    for parameter in model.parameters():
        parameter.data.fill_(0.25)
    return model


@pytest.mark.parametrize("weights", LLAMA_DIGESTS.values(), ids=LLAMA_DIGESTS)
def test_format_1_resumes_whichever_transformers_wrote_it(tmp_path, weights):
    options = {"bos_token_id": 1, "eos_token_id": 1, "max_new_tokens": 5, "stop_strings": ["w9"]}
    options |= {"do_sample": True, "seed": 0, "top_k": 50}
    line = {"index": 0, "input": "w1", "prediction": "kept w9"}
    format_1_folder(tmp_path, FORMAT_1 | {"weights": weights, "generation_options": options}, [line])
    given = {"texts": ["w1"], "stop_strings": ["w9"], "do_sample": True}
    assert run(tmp_path, constant("llama"), **given).predictions == ["kept "]
    with pytest.raises(InputError, match="other weights"):
        run(tmp_path, constant("llama", rope_scaling={"type": "linear", "factor": 2.0}), **given)


def test_format_1_is_held_to_the_run_that_continues_it(tmp_path):
    inputs = _identity.of_rows([Row.of_ids(0, [4]), Row.of_ids(1, [5])])
    format_1_folder(tmp_path, FORMAT_1 | {"inputs": inputs}, [{"index": 0, "input": "w7", "prediction": "kept"}])
    with pytest.raises(InputError, match=r"Line 1 .* is from another run"):
        run(tmp_path, constant("t5"), ["w1", "w2"])
    format_1_folder(tmp_path, FORMAT_1 | {"inputs": inputs}, [{"index": 0, "input": "w1", "prediction": "kept"}])
    for _ in range(2):
        assert run(tmp_path, constant("t5"), ["w1", "w2"]).predictions[0] == "kept"
    assert len(stored(tmp_path)) == 2
    with pytest.raises(InputError, match="layer_norm_epsilon"):
        run(tmp_path, constant("t5", layer_norm_epsilon=1.0), ["w1", "w2"])


def test_another_config_or_other_special_tokens_are_refused(tmp_path):
    options, special = {"max_new_tokens": 2, "output_dir": tmp_path, "progress": False}, tokenizer()
    special.add_special_tokens({"additional_special_tokens": ["w25"]})
    evaluate(build("llama"), tokenizer(), ["w1"], **options)
    evaluate(build("llama", use_cache=True, architectures=["Other"]), tokenizer(), ["w1"], **options)
    for model, words, message in (
        (build("llama", hidden_act="relu"), tokenizer(), "config settings (hidden_act)"),
        (build("llama", rope_scaling={"type": "linear", "factor": 2.0}), tokenizer(), "rope.factor"),
        (build("llama"), special, "special tokens"),
    ):
        with pytest.raises(InputError, match=re.escape(message)):
            evaluate(model, words, ["w1"], **options)


@pytest.mark.parametrize("log", ["predictions.jsonl", "losses.jsonl"])
@pytest.mark.parametrize("has_mark", [True, False])
def test_another_runs_rows_copied_in_are_refused(tmp_path, log, has_mark):
    for seed in (0, 1):
        run(tmp_path / str(seed), build(seed=seed), TEXTS[:2], metrics="loss")
    foreign = (tmp_path / "1" / log).read_text()
    (tmp_path / "0" / log).write_text(foreign := foreign if has_mark else foreign.replace('"run"', '"was"'))
    with pytest.raises(InputError, match="from another run"):
        run(tmp_path / "0", build(), TEXTS[:2], metrics="loss")
    assert (tmp_path / "0" / log).read_text() == foreign


@pytest.mark.parametrize(
    "program",
    [
        "TOKEN = {}\ndef f(): return TOKEN",
        "TOKEN = {}\ndef g(): return [TOKEN for _ in 'a']\ndef f(): return g() or f()",
        "def f(*, token={}): return token",
        "import re\nPATTERN = re.compile('a{}')\ndef f(): return PATTERN",
        "import types\nm = types.ModuleType('m')\nm.__file__, m.token = 'm.py', {}\ndef f(): return m.token",
        "TOKEN = {}\nclass F:\n def __call__(self): return TOKEN\nf = F()",
        "class F:\n __slots__ = 'token',\nf = F()\nf.token = {}",
        "import functools\nTOKEN = {}\n@functools.cache\ndef f(): return TOKEN",
        "f = [[[[[[[[[[[[{}]]]]]]]]]]]]",
    ],
)
def test_a_callable_counts_with_all_that_it_reads(program):
    def described(token):
        exec(program.format(token), names := {"__name__": "__main__"})
        return _describe.describe(names["f"])

    assert described(4) == described(4) != described(5)


def test_a_processor_that_prepares_itself_resumes_its_own_folder(tmp_path):
    processors = transformers.LogitsProcessorList([transformers.NoBadWordsLogitsProcessor([[5]], 1)])
    first, second = (run(tmp_path, texts=TEXTS[:2], logits_processor=processors) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("cut", [0, 1, 40, 300, -1])
def test_a_log_cut_at_any_byte_resumes(tmp_path, cut):
    run(tmp_path)
    log = tmp_path / "predictions.jsonl"
    log.write_bytes(log.read_bytes()[:cut])
    assert_resumes(tmp_path, 14 - log.read_bytes().count(b"\n"))
    assert sorted(row["index"] for row in stored(tmp_path)) == list(range(14))


def test_damaged_lines_are_redone(tmp_path):
    run(tmp_path)
    log = tmp_path / "predictions.jsonl"
    log.write_bytes(b"\0\xff\0\n[]\n" + b'{"index": 99}\n' + b"".join(log.read_bytes().splitlines(True)[3:]))
    assert_resumes(tmp_path, 3)


def test_a_full_disk(tmp_path, monkeypatch):
    store = _folder._store

    def filling(path, mode, data):
        if mode == "ab" and path.exists():
            store(path, mode, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        store(path, mode, data)

    with monkeypatch.context() as patch:
        patch.setattr(_folder, "_store", filling)
        with pytest.raises(OSError, match="No space"):
            run(tmp_path)
    assert_resumes(tmp_path, 14 - (tmp_path / "predictions.jsonl").read_bytes().count(b"\n"))


@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_killed_process(tmp_path):
    program = (
        "import os, sys; from tests.evaluation.test_folder import *; model = build();"
        "sizes = watch_batches(model, lambda *_: len(sizes) == 3 and os.kill(os.getpid(), 9)); run(sys.argv[1], model)"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program, tmp_path], env=env, cwd=ROOT).returncode == -signal.SIGKILL
    assert 0 < len(stored(tmp_path)) < 14
    assert_resumes(tmp_path, 14 - len(stored(tmp_path)))


def test_metrics_and_references_may_change(tmp_path):
    model = build()
    sizes = watch_batches(model)
    for references, passes in ((REFERENCES, 2), (REFERENCES, 0), (TEXTS, 1)):
        sizes.clear()
        result = run(tmp_path, model, references=references, metrics="loss,bleu")
        assert result.scores == pytest.approx(run(None, references=references, metrics="loss,bleu").scores)
        assert sum(sizes) == 1 + 14 * passes


def allow(token):
    return lambda row, ids: [token]


def test_another_runs_folder_is_refused_and_untouched(tmp_path):
    nudged = build()
    nudged.decoder.final_layer_norm.weight.data[7] += 1e-6
    options = {"prefix_allowed_tokens_fn": allow(4), "do_sample": True}
    run(tmp_path, **options)
    run(tmp_path, **options | {"prefix_allowed_tokens_fn": allow(4)})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change, message in (
        ({"model": nudged}, "weights"),
        ({"texts": TEXTS[::-1]}, "inputs"),
        ({"prefix": "w1 "}, "inputs"),
        ({"max_new_tokens": 6}, "generation options"),
        ({"seed": 1}, "generation options"),
        ({"prefix_allowed_tokens_fn": allow(5)}, "generation options"),
    ):
        with pytest.raises(InputError, match=f"other {message}"):
            run(tmp_path, **options | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("results.json", "{}", InputError),
        ("run.json", "[]", InputError),
        ("run.json", '{"format_version": 3}', UnsupportedError),
    ],
)
def test_a_folder_that_is_not_ours(tmp_path, name, content, error):
    (tmp_path / name).write_text(content)
    with pytest.raises(error):
        run(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


def test_another_adapter_is_another_model(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(), peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False))
    model.add_adapter("other", peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    assert run(tmp_path, model) == run(tmp_path, model)
    with model.disable_adapter(), pytest.raises(InputError, match="other weights"):
        run(tmp_path, model)
    model.set_adapter("other")
    with pytest.raises(InputError, match="other weights"):
        run(tmp_path, model)


def test_two_runs_at_once(tmp_path):
    model = build()
    watch_batches(model, lambda *_: run(tmp_path))
    with pytest.raises(InputError, match="Another run"):
        run(tmp_path, model)


def test_text_stays_one_line_of_text(tmp_path):
    text = "w1 \x1b[2J \u2028 \x85 \r\n größe"
    run(tmp_path, texts=[text])
    assert [row["input"] for row in stored(tmp_path)] == [text]
    assert (tmp_path / "predictions.jsonl").read_text()[:-1].isprintable()


@pytest.mark.cpu_only
@pytest.mark.slow
def test_two_ranks_under_a_launcher_resume_one_ranks_run(tmp_path, tmp_path_factory):
    run(tmp_path)
    log = tmp_path / "predictions.jsonl"
    log.write_bytes(b"".join(log.read_bytes().splitlines(True)[:3]))
    outputs = run_ranks("tests.evaluation.ranks_worker", 2, tmp_path_factory.mktemp("ranks"), tmp_path)
    assert all("matched" in output for output in outputs)
    assert sorted(row["index"] for row in stored(tmp_path)) == list(range(14))
    assert_resumes(tmp_path, 0)
