import json

import pytest
from click.testing import CliRunner

from safeops import InputError
from safeops.cli import _files, main
from safeops.evaluation import evaluate
from tests.evaluation.models import build, sentences, tokenizer

ROWS = [["NA", "007"], ['say "hi", twice', "null"], ["größe; 1.50", "two\nlines"]]
CLEAN = 'text,fixed text\nNA,007\n"say ""hi"", twice",null\ngröße; 1.50,"two\nlines"\n'
RECORDS = [{"text": a, "fixed text": b} for a, b in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    "bom-crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title.csv": "Reviews, May\ntext\n,\n" + CLEAN.replace("007\n", "007\n\n,\n") + ",\n",
    "header.csv": CLEAN.replace("text,fixed text", " TEXT , Fixed_Text ,"),
    "semicolons.csv": 'sep=;\nid;text;fixed text\n1;NA;007\n2;"say ""hi"", twice";null\n3;"größe; 1.50";"two\nlines"',
    "spaced.csv": 'text, fixed text\nNA, 007\n"say ""hi"", twice", null\ngröße; 1.50, "two\nlines"\n',
    "quoted.tsv": 'text\tfixed text\nNA\t007\n"say ""hi"", twice"\tnull\ngröße; 1.50\t"two\nlines"\n',
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({name: [row[name] for row in RECORDS] for name in RECORDS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in RECORDS[0]}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
}


def read(folder, name, content, columns=("text", "fixed text")):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _files.read_table(folder / name, columns, None)


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == ROWS


def test_parquet(tmp_path):
    with pytest.importorskip("duckdb").connect() as connection:
        connection.execute('create table t (text varchar, "fixed text" varchar)').executemany(
            "insert into t values (?, ?)", ROWS
        )
        connection.table("t").write_parquet(str(tmp_path / "rows"))
    assert read(tmp_path, "rows[1].parquet", (tmp_path / "rows").read_bytes()) == ROWS


def test_a_file_that_is_not_parquet(tmp_path):
    pytest.importorskip("duckdb")
    with pytest.raises(InputError, match="as Parquet"):
        read(tmp_path, "a.parquet", "text")


def test_cells_stay_text(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"text": 1.50, "fixed text": ["1e3", 1e3]}') == [["1.50", ["1e3", "1e3"]]]
    assert read(tmp_path, "a.tsv", 'text\tfixed text\n"Go," she said\t5" nails\n') == [['"Go," she said', '5" nails']]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,target\na,b\n", "no column 'fixed text'. Its columns are 'text', 'target'"),
        ("a.csv", "text,text,fixed text\na,b,c\n", "several columns 'text'"),
        ("a.csv", CLEAN + "a, \n", "line 6: column 'fixed text' is empty"),
        ("a.csv", CLEAN + "a\n", "line 6: column 'fixed text' is empty"),
        ("a.csv", CLEAN + "a,b,c\n", "line 6 has 3 cells"),
        ("a.csv", CLEAN + '"a,b\nc,d\n', "line 6 has a stray quote"),
        ("a.csv", CLEAN * 2, "line 6 repeats the header"),
        ("a.csv", "", "no rows"),
        ("a.csv", "text,fixed text\n", "no rows"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("a.csv", CLEAN.encode("cp1252"), "UTF-8"),
        ("a.csv", CLEAN + "a" * 2_000_000, "limit of 1,000,000"),
        ("a.csv", CLEAN + '"' + "a\n" * 600_000, "limit of 1,000,000"),
        ("a.tsv", 'text\tfixed text\n"a\tb\nc"\td\n', "runs over other rows"),
        ("a.jsonl", '{"text": "a", "fixed text": null}', "line 1: column 'fixed text' is empty"),
        ("a.jsonl", '{"text": "a"', "line 1 is not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[1]", "not an object"),
        ("a.json", '{"text": ["a"], "fixed text": []}', "aligned"),
        ("a.xlsx", "text", "extension"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_files_that_are_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("content", ["text\nfirst\nText; then call\nlast\n", "Text,,\nid,text,x\n1,a,b\n"])
def test_two_lines_that_could_each_be_the_header(tmp_path, content):
    with pytest.raises(InputError, match="could each be the header"):
        read(tmp_path, "a.csv", content, ["text"])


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
    return lambda line: CliRunner().invoke(main, f"eval --max-new-tokens 4 {line}".split())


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
        ("--inputs 0.txt --references a.csv", "14 lines but a.csv has 15"),
        ("--inputs 0.txt --references 1.txt --metrics blue", "no metric 'blue'"),
        ("--inputs 0.txt --metrics bleu", "needs references"),
        ("--inputs 0.txt --device gpu", "device 'gpu'"),
    ],
)
def test_one_clear_line_before_the_model_loads(command, line, message):
    result = command(f"--model absent/model/folder {line}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
