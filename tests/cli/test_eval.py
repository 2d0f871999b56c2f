import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from click.testing import CliRunner

from safeops.cli import main
from safeops.cli._eval import _stop_string
from safeops.cli._printing import printable
from safeops.evaluation import compare, evaluate
from tests.evaluation.models import alone, build, sentences, tokenizer
from tests.versions import since

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('No tools') if m.role == 'tool' else m.content }} w1 {% endfor %}"
    "{{ ending | default('w2') }}"
)
has_templates = pytest.mark.skipif(not hasattr(tokenizer(), "apply_chat_template"), reason="needs chat templates")


def test_a_model_saved_without_its_tokenizer(command):
    build().save_pretrained("bare")
    assert command("--model bare --inputs 0.txt").exit_code == 1
    assert command("--model bare --inputs 0.txt --tokenizer model").exit_code == 0


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build().save_pretrained("model")
    tokenizer().save_pretrained("model")
    for seed in range(3):
        (tmp_path / f"{seed}.txt").write_text("\r\n".join(sentences(seed=seed)) + "\r\n" * seed)
    (tmp_path / "a.csv").write_text(
        "in,out\n" + "".join(f"{a},{b}\n" for a, b in zip(sentences(), sentences(seed=1), strict=True))
    )
    return lambda line: CliRunner().invoke(main, shlex.split(f"eval --max-new-tokens 4 {line}"))


def test_scores_from_a_table_and_from_aligned_files(command):
    def expected(*seeds, rows=14, **options):
        references = list(zip(*(sentences(seed=seed)[:rows] for seed in seeds), strict=True))
        return evaluate(build(), tokenizer(), sentences()[:rows], references, max_new_tokens=4, **options).scores

    table = "--model model --data a.csv --input-column in --reference-column out"
    assert json.loads(command(f"{table} --json").stdout)["scores"] == expected(1)
    result = command(
        "--model model --inputs 0.txt --references 1.txt 2.txt --limit 9 --metrics chrf --num-beams 2 --json"
    )
    assert json.loads(result.stdout)["scores"] == expected(1, 2, rows=9, metrics="chrf", num_beams=2)
    result = command(f"{table} --metrics chrf --bootstrap 5 --output-dir out")
    assert result.stdout.split()[:2] == ["chrf", f"{expected(1)['chrf']:.4f}"]
    assert "14/14" in result.stderr
    assert (
        command("--model model --inputs 0.txt").stdout.splitlines()
        == evaluate(build(), tokenizer(), sentences(), max_new_tokens=4).predictions
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--data a.csv --input-column x", "Its columns are 'in', 'out'"),
        ("--inputs 0.txt --references a.csv", "14 lines but a.csv has 15 lines"),
        ("--inputs 0.txt --references 1.txt --metrics blue", "no metric 'blue'"),
        ("--inputs 0.txt --metrics bleu", "needs references"),
        ("--inputs 0.txt --bootstrap 5", "needs references"),
        ("--inputs 0.txt --device gpu", "device 'gpu'"),
        ("--inputs 0.txt --device hpu", "device 'hpu'"),
        ("--inputs 0.txt --device meta", "device 'meta'"),
        ("--inputs 0.txt --references 1.txt --metrics chrf --bleu-tokenizer zh", "not among --metrics"),
        ("--inputs 0.txt --base-model model", "is for an adapter"),
        ("--inputs 0.txt", "Cannot load 'absent/model/folder'"),
    ],
)
def test_one_clear_line_before_the_model_loads(command, line, message):
    result = command(f"--model absent/model/folder {line}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--do-sample --temperature nan",
        "--top-p nan",
        "--repetition-penalty inf",
        f"--seed {2**64}",
        "--encoding ansi-ish",
        "--encoding hex",
        "--stop ''",
        pytest.param("--stop \udcff", id="undecodable"),
        "--chat-template-kwargs [1]",
        "--chat-template-kwargs {",
        "--beams 2",
    ],
)
def test_a_bad_flag_gives_one_line(flags):
    result = CliRunner().invoke(main, ["eval", "--model", "absent/model/folder", *shlex.split(flags)])
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert next(flag for flag in reversed(flags.split()) if flag.startswith("--")) in result.stderr


def refusal(result):
    """The last line, below whatever transformers printed as it loaded."""
    assert (type(result.exception), result.exit_code, result.stdout) == (SystemExit, 1, "")
    line = result.stderr.splitlines()[-1]
    assert line.startswith("Error: ")
    return line


def test_broken_weights(command):
    weights = max(Path("model").iterdir(), key=os.path.getsize)
    for broken in (weights.read_bytes()[:3000], b"version 1\noid sha256:0\n"):
        weights.write_bytes(broken)
        assert "Cannot load 'model'" in refusal(command("--model model --inputs 0.txt"))


def test_a_checkpoint_without_its_head_is_not_scored_with_a_random_one(command):
    build("llama").model.save_pretrained("headless")
    assert "lm_head.weight" in refusal(command("--model headless --tokenizer model --inputs 0.txt"))


def test_a_line_of_output_for_each_line_of_input(command):
    words = ["a\xa0b", "c\u200cd\u200de\u3000f", "g\nh", "i\x1b[2J\r\x85\u2028j"] * 8
    vocabulary = {f"{word}{n}": n for n, word in enumerate(words[:29])} | {"?": 29}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained("odd")
    build("llama").save_pretrained("odd")
    Path("in.txt").write_text("\nx\n \ny\n\n")
    first, second = json.loads(command("--model odd --inputs in.txt --json").stdout)["predictions"]
    lines = command("--model odd --inputs in.txt").stdout.splitlines()
    assert lines == [printable(text).replace("\n", "\\n") for text in ("", first, "", second, "")]
    assert list(map(printable, words[:4])) == [*words[:3], r"i\x1b[2J\r\x85\u2028j"]


def test_the_tokenizer_of_bleu(command):
    result = command("--model model --inputs 0.txt --references 1.txt --bleu-tokenizer char")
    assert "tok:char" in result.stdout.splitlines()[0]


@pytest.fixture
def chat_model(command):
    model, words = build("llama"), tokenizer()
    words.chat_template = TEMPLATE
    model.save_pretrained("chat")
    words.save_pretrained("chat")
    return model


@has_templates
@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ("--no-chat", "{}"),
        ("--chat", "{} w1 w2"),
        ("--chat-template-kwargs {}", "{} w1 w2"),
        ("--system 'w5 w6' --prefix 'w7 '", "w5 w6 w1 w7 {} w1 w2"),
        pytest.param("""--chat-template-kwargs '{"ending": "w9"}'""", "{} w1 w9", marks=since(4, 39)),
    ],
)
def test_chat(command, chat_model, flags, prompt):
    result = command(f"--model chat --inputs 0.txt --limit 4 {flags}")
    assert result.stdout.splitlines() == alone(chat_model, map(prompt.format, sentences()[:4]), max_new_tokens=4)


@has_templates
def test_a_chat_model_needs_a_decision(command, chat_model):
    assert "(--no-chat)" in refusal(command("--model chat --inputs 0.txt"))
    assert "Leave one of them out" in refusal(command("--model chat --inputs 0.txt --no-chat --system w1"))


@has_templates
def test_rows_of_messages(command, chat_model):
    [answer] = alone(chat_model, ["w3 w1 w2"], max_new_tokens=4)
    line = "--model chat --data a.jsonl --input-column messages --metrics exact_match"
    messages = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": answer}]
    Path("a.jsonl").write_text(json.dumps({"messages": messages}))
    assert command(line).stdout.split()[:2] == ["exact_match", "1.0000"]
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": "tool", "content": "w3"}, *messages]}))
    assert "No tools" in refusal(command(line))


@has_templates
def test_stop_strings_and_the_count_of_empty_predictions(command, chat_model):
    whole = alone(chat_model, sentences(), max_new_tokens=4)
    stop = whole[0].split()[0]
    expected = [text.partition(stop)[0].strip() for text in whole]
    result = command(rf"--model chat --no-chat --inputs 0.txt --stop '\n' --stop {stop}")
    assert [line.strip() for line in result.stdout.splitlines()] == expected
    assert f"14 rows; {expected.count('')} predictions are empty" in result.stderr


def test_escapes_in_a_stop_string():
    assert _stop_string(r"\n\tQ: \\n \é") == "\n\tQ: \\n \\é"


def lora(family, **options):
    peft = pytest.importorskip("peft")
    build(family).save_pretrained("base")
    tokenizer().save_pretrained("base")
    base = build(family)
    if rows := options.pop("rows", None):
        base.resize_token_embeddings(rows)
    base.name_or_path = "base"
    task = "SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM"
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False, **options)).eval()
    model.save_pretrained("lora")
    return model


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_lora_folder(command, family):
    expected = alone(lora(family, lora_alpha=256), sentences(), max_new_tokens=4)
    assert expected != alone(build(family), sentences(), max_new_tokens=4)
    assert command("--model lora --inputs 0.txt").stdout.splitlines() == expected
    shutil.copy("base/config.json", "lora")  # As some training tools do.
    shutil.move("base", "moved")
    assert command("--model lora --base-model moved --inputs 0.txt").stdout.splitlines() == expected


def test_a_lora_folder_with_added_tokens(command):
    model, words = lora("llama", rows=32, modules_to_save=["embed_tokens", "lm_head"]), tokenizer()
    words.add_tokens(["new"])
    words.save_pretrained("lora")
    Path("in.txt").write_text("w1 new")
    expected = evaluate(model, words, ["w1 new"], max_new_tokens=4).predictions
    assert command("--model lora --inputs in.txt").stdout.splitlines() == expected


def test_an_adapter_whose_weights_do_not_fit_its_config(command):
    lora("llama")
    config = Path("lora/adapter_config.json")
    config.write_text(config.read_text().replace("q_proj", "k_proj"))
    assert "missing adapter keys" in refusal(command("--model lora --inputs 0.txt"))


def test_languages_of_t5(command):
    model = build(task_specific_params={"translation_en_to_de": {"prefix": "w5 "}, "summarization": {"prefix": "w6 "}})
    model.save_pretrained("model")
    expected = alone(model, [f"w5 {text}" for text in sentences()], max_new_tokens=4)
    assert command("--model model --inputs 0.txt --source-lang en --target-lang de").stdout.splitlines() == expected
    assert "such as en_to_de" in refusal(command("--model model --inputs 0.txt --target-lang fr"))
    assert "Leave --prefix out" in refusal(command("--model model --inputs 0.txt --target-lang de --prefix w1"))
    build().save_pretrained("model")
    assert "takes no language codes" in refusal(command("--model model --inputs 0.txt --target-lang de"))


def inputs_in(folder):
    return [json.loads(line)["input"] for line in Path(folder, "scores.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("flags", ["--input-column in --input-column out", "--data a.csv", "--prefix a --prefix b"])
def test_a_repeated_flag_drops_nothing(command, flags):
    result = command(f"--model model --data a.csv {flags}")
    assert (result.exit_code, f"{flags.split()[0]} is given 2 times" in result.stderr) == (2, True)


@has_templates
def test_a_conversational_completion_is_the_reference(command, chat_model):
    [answer] = alone(chat_model, ["w3 w1 w2"], max_new_tokens=4)
    line = "--model chat --data a.jsonl --input-column prompt --reference-column completion --metrics exact_match"
    prompt, turns = [{"role": "user", "content": "w3"}], [{"role": "assistant", "content": t} for t in (answer, "no")]
    Path("a.jsonl").write_text("\n".join(json.dumps({"prompt": prompt, "completion": [turn]}) for turn in turns))
    assert command(line).stdout.split()[:2] == ["exact_match", "0.5000"]
    Path("a.jsonl").write_text(json.dumps({"prompt": prompt, "completion": turns}))
    assert "line 1: column 'completion' holds messages that are not one assistant turn" in refusal(command(line))


SQUAD = [
    {"context": r"w1 {question} {0} \n", "question": "w2", "answers": {"text": ["w3", "w4"]}, "a.b": "w5"},
    {"context": "", "question": "}w6{", "answers": {"text": ["w7"]}, "a.b": "w8"},
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_a_template_with_nested_columns_leaves_a_rows_text_as_it_is(command, name):
    table = pytest.importorskip("polars").DataFrame(SQUAD)
    {"a.jsonl": table.write_ndjson, "a.json": table.write_json, "a.parquet": table.write_parquet}[name](name)
    line = f"--model model --data {name} --reference-column answers.text --metrics f1"
    assert (
        command(line + r" --template '{context}\n{{{question}}} {answers.text.0} {a.b}' --output-dir out").exit_code
        == 0
    )
    assert inputs_in("out") == ["w1 {question} {0} \\n\n{w2} w3 w5", "\n{}w6{} w7 w8"]
    assert json.loads(Path("out/scores.jsonl").read_text().splitlines()[0])["reference"] == ["w3", "w4"]
    assert "holds a list of 2" in refusal(command(line + " --template {answers.text}"))
    assert "has nothing at 'answers.text.1'" in refusal(command(line + " --template {answers.text.1}"))
    assert "has nothing at 'question.__class__'" in refusal(command(line + " --template {question.__class__}"))
    assert "Its columns are 'text'" in refusal(command(line + " --template {answers.txt}"))


@pytest.mark.parametrize("template", ["{in", "in}", "{}", "in", "{in} --input-column in"])
def test_a_bad_template(command, template):
    result = command(f"--model model --data a.csv --template {template}")
    assert (result.exit_code, result.stderr.count("\n"), "--template" in result.stderr) == (2, 1, True)


def plain(line):
    return CliRunner().invoke(main, shlex.split(line))


def test_predictions_are_scored_with_no_model_and_compared(command):
    Path("b.csv").write_text("q,old,new,answer\n1,The Rhine,rhine!,Rhine\n2,,Bonn,Bonn\n3,x,y,z\n")
    line = "eval --data b.csv --reference-column answer --metrics exact_match,f1 --normalize squad --json"
    for column, right in (("old", 1), ("new", 2)):
        report = json.loads(plain(f"{line} --predictions {column} --input-column q --output-dir {column}").stdout)
        assert (report["scores"], report["num_rows"]) == ({"exact_match": right / 3, "f1": right / 3}, 3)
    assert inputs_in("old") == ["1", "2", "3"]
    assert plain("compare new old").stdout.splitlines()[1].split()[:4] == ["exact_match", "0.6667", "0.3333", "+0.3333"]
    expected = compare("new", "old", metric="f1")
    report = json.loads(plain("compare new old --metric f1 --json").stdout)
    assert (list(report), report["f1"]["p_value"]) == (["f1"], expected.p_value)
    plain(f"{line} --predictions old --limit 2 --output-dir short")
    assert "new and short were run on different rows" in refusal(plain("compare new short"))
    assert plain("eval --predictions 1.txt --references 1.txt --metrics chrf").stdout.split()[:2] == [
        "chrf",
        "100.0000",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--predictions in --reference-column out --model model", "--model has no use"),
        ("--predictions in --reference-column out --num-beams 2", "--num-beams has no use"),
        ("--predictions in", "needs references"),
        ("--predictions in --reference-column out --metrics loss", "need a model"),
        ("--predictions in --reference-column out --normalize upper", "normalize is 'upper'"),
        ("--input-column in", "Pass --model"),
    ],
)
def test_what_scoring_without_a_model_refuses(command, flags, message):
    assert message in plain(f"eval --data a.csv {flags}").stderr


def test_the_perplexity_of_plain_text(command):
    build("llama").save_pretrained("model")
    Path("in.txt").write_text("w1 w2 w3\nw4 w5\n")
    report = json.loads(command("--model model --inputs in.txt --metrics perplexity --json").stdout)
    expected = evaluate(build("llama"), tokenizer(), ["w1 w2 w3", "w4 w5"], metrics="perplexity").scores
    assert (report["scores"], report["num_rows"]) == (expected, 2)
