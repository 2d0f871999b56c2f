import gzip
import io
import json

import numpy as np
import pytest

from safeops import InputError
from safeops.cli import _files, _json_rows

pytestmark = pytest.mark.cpu_only

CHAT = [{"role": "user", "content": "a"}]
ROWS = [["NA", "007"], ['say "hi", twice', "null"], ["größe; 1.50", "two\nlines"]]
CLEAN = 'text,fixed text\nNA,007\n"say ""hi"", twice",null\ngröße; 1.50,"two\nlines"\n'
ENDED = 'NA,007,\n"say ""hi"", twice",null,\ngröße; 1.50,"two\nlines",\n'
RECORDS = [{"text": a, "fixed text": b} for a, b in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    "bom-crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title.csv": "Reviews, May\ntext\n,\n" + CLEAN.replace("007\n", "007\n\n,\n") + ",\n",
    "header.csv": CLEAN.replace("text,fixed text", " TEXT , Fixed_Text ,"),
    "semicolons.csv": 'sep=;\nid;text;fixed text\n1;NA;007\n2;"say ""hi"", twice";null\n3;"größe; 1.50";"two\nlines"',
    "spaced.csv": 'text, fixed text\nNA, 007\n"say ""hi"", twice", null\ngröße; 1.50, "two\nlines"\n',
    "quoted.tsv": 'text\tfixed text\nNA\t007\n"say ""hi"", twice"\tnull\ngröße; 1.50\t"two\nlines"\n',
    "excel.txt": 'text\t"fixed\ntext"\r\nNA\t007\r\n"say ""hi"", twice"\tnull\r\ngröße; 1.50\t"two\nlines"\r\n',
    "wrapped-header.csv": 'text,fixed text,"Notes\n(optional)"\n' + ENDED,
    "ended-rows.csv": "text,fixed text\n" + ENDED,
    "open-quote-in-title.csv": '"Reviews\n' + CLEAN,
    "joined.jsonl": "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS),
    "list.json": json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({name: [row[name] for row in RECORDS] for name in RECORDS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in RECORDS[0]}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
}


def read(folder, name, content, columns=("text", "fixed text"), **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _files.read_table(folder / name, columns, **options)


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == ROWS


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(("ending", "encoding"), [(".GZ", "utf-8"), ("", "utf-16"), (".gz", "utf-16")])
def test_gzip_and_utf_16(tmp_path, name, ending, encoding):
    data = SAVED[name].encode(encoding)
    assert read(tmp_path, name + ending, gzip.compress(data) if ending else data) == ROWS


@pytest.mark.parametrize("name", ["clean.csv", "quoted.tsv", "list.json"])
def test_a_named_encoding(tmp_path, name):
    assert read(tmp_path, name, SAVED[name].encode("cp1252"), encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "text,fixed text\na,b\nc,d,\ne,f\n",
        "text,fixed text\na,b,\nc,d,\ne,f\n",
        "id,text,fixed text\nx,a,b\ny,c,d,, \nz,e,f\n",
        "text,fixed text,note\na,b,x\nc,d,,\ne,f,\n",
    ],
)
def test_a_stray_tab_is_no_text_but_another_delimiter_may_be(tmp_path, content):
    assert read(tmp_path, "a.tsv", content.replace(",", "\t")) == [["a", "b"], ["c", "d"], ["e", "f"]]
    assert read(tmp_path, "a.tsv", content.replace(",", "\t"), limit=1) == [["a", "b"]]
    for mark in ",;|":
        with pytest.raises(InputError, match=r"line [23] has \d cells .* Put quotes"):
            read(tmp_path, "a.csv", content.replace(",", mark))


def test_a_delimiter_ends_every_row_or_none(tmp_path):
    content = "text,fixed text\n" + "a,b,\n" * 60
    assert read(tmp_path, "a.csv", content) == [["a", "b"]] * 60
    with pytest.raises(InputError, match="line 62 has 2 cells but other rows have 3"):
        read(tmp_path, "a.csv", content + "c,d\n")


def test_short_rows_are_refused_however_many_since_any_cell_may_be_the_lost_one(tmp_path):
    with pytest.raises(InputError, match="line 2 has 2 cells"):
        read(tmp_path, "a.csv", "text,fixed text,source\na,web\nc,d,web\ne,web\n")


def test_a_comma_that_may_end_the_text_of_a_lone_column(tmp_path):
    with pytest.raises(InputError, match="line 3 has 2 cells"):
        read(tmp_path, "a.csv", "text\nHello\nDear Sir,\n", ["text"])


def parquet(**columns):
    pytest.importorskip("polars").DataFrame(columns).write_parquet(data := io.BytesIO())
    return data.getvalue()


def test_parquet(tmp_path):
    texts, fixed = zip(*ROWS, strict=True)
    data = parquet(Text=["x"] * 3, text=texts, Fixed_Text=fixed)
    assert read(tmp_path, "rows[1].parquet", data) == ROWS
    assert read(tmp_path, "a.parquet", data, ["Text"]) == [["x"]] * 3
    with pytest.raises(InputError, match="several columns 'TEXT'"):
        read(tmp_path, "a.parquet", data, ["TEXT"])
    data = parquet(chat=[CHAT], several=[["a", "b"]], number=[7], single=np.float32([0.1]))
    assert read(tmp_path, "a.parquet", data, ["chat", "several", "number", "single"]) == [[CHAT, "a", "b", "7", "0.1"]]


@pytest.mark.parametrize("column", [[1.0, None], np.float64([1, "nan"]), np.float32([1, "nan"]), [[1.0], [np.nan]]])
def test_a_missing_value_in_parquet(tmp_path, column):
    data = parquet(a=["x", "y"], b=column)
    assert read(tmp_path, "a.parquet", data, "ab", limit=1) == [["x", "1.0"]]
    with pytest.raises(InputError, match="row 2: column 'b' is empty"):
        read(tmp_path, "a.parquet", data, "ab")


def test_a_time_zone_in_another_parquet_column(tmp_path):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.table({"text": ["a"], "written": arrow.array([0], arrow.timestamp("s", "+05:30"))})
    writer.write_table(table, data := io.BytesIO())
    assert read(tmp_path, "a.parquet", data.getvalue(), ["text"]) == [["a"]]


def test_a_file_that_is_not_whole_parquet(tmp_path):
    for data in (b"", b"text", parquet(text=["a"])[:-20]):
        with pytest.raises(InputError, match="as Parquet"):
            read(tmp_path, "a.parquet", data)


def test_numbers_in_chat_messages_stay_numbers(tmp_path):
    chat = [{"role": "tool", "content": {"count": 3, "share": 0.5}}, *CHAT]
    for name in ("a.jsonl", "a.json"):
        assert read(tmp_path, name, json.dumps({"text": chat}), ["text"]) == [[chat]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,fixed text\n" + "a,b\n" * 9999),
        ("a.tsv", "text\tfixed text\n" + "a\tb\n" * 9999),
        ("a.jsonl", '{"text": "a", "fixed text": "b"}\n' * 9999),
        ("a.json", '{"text": "a", "fixed text": "b"}\n' * 9999),
    ],
    ids=lambda value: value[:7],
)
def test_a_limit_reads_only_the_start(tmp_path, name, content):
    assert read(tmp_path, name, content.encode() + b"\xff", limit=2) == [["a", "b"]] * 2


def test_a_limit_does_not_change_how_quotes_are_read(tmp_path):
    content = 'text\n"Go"\n' + "a\n" * 99 + '"Go," she said\n'
    assert read(tmp_path, "a.tsv", content, ["text"], limit=1) == [['"Go"']]


def test_aligned_files(tmp_path):
    first, second = tmp_path / "a.txt", tmp_path / "b.gz"
    first.write_text("a \r\n\r\nc\u2028d\r\n", encoding="utf-16")
    second.write_bytes(gzip.compress("\ufeffb\n\n\ufeffe".encode()))
    assert _files.read_aligned([first, second]) == [["a", "b"], [], ["c\u2028d", "e"]]
    first.write_bytes(b"a\n" * 9999 + b"\xff")
    assert _files.read_aligned([first, second], limit=1) == [["a", "b"]]
    with pytest.raises(InputError, match=r"b\.gz, line 2 is empty"):
        _files.read_aligned([first, second])


def test_cells_stay_text(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"text": 1.50, "fixed text": ["1e3", 1e3]}') == [["1.50", "1e3", "1e3"]]
    assert read(tmp_path, "a.tsv", 'text\tfixed text\n"Go," she said\t5" nails\n') == [['"Go," she said', '5" nails']]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,target\na,b\n", "no column 'fixed text'. Its columns are 'text', 'target'"),
        ("a.csv", "text,text,fixed text\na,b,c\n", "several columns 'text'"),
        ("a.csv", CLEAN + "a, \n", "line 6: column 'fixed text' is empty"),
        ("a.csv", CLEAN + "a\n", "line 6 has 1 cells but the header has 2"),
        ("a.csv", "id,text,fixed text,source\n1,teh,the,web\nhelo,hello,web\n", "line 3 has 3 cells"),
        ("a.csv", "text,fixed text,note\nhello, wrld,Hello world,\nteh,the,\n", "line 2 has 4 cells"),
        ("a.csv", "text,fixed text\na,b\nc,d,e\nf,g,h\ni,j,k\n", "line 3 has 3 cells"),
        ("a.csv", "id,text,fixed text,source\n1,a,b,,\n2,c,d,,\ne,f,web,\n3,g,h,,\n", "line 2 has 5 cells"),
        ("a.csv", "id,text,fixed text,note\n1,a,b,\n2,c,d\nhelo,hello,rare\n", "line 3 has 3 cells"),
        ("a.csv", "text,fixed text,source\nteh,the,web\nhelo,web\n", "line 3 has 2 cells"),
        ("a.csv", ("\ufeff" + CLEAN) * 2, "line 6 repeats the header"),
        ("a.csv", CLEAN + "Fixed text,Text\nb,a\n", "line 6 repeats the header"),
        ("a.csv.gz", CLEAN, "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "not a whole gzip file"),
        ("a.jsonl", '{"text": "a", "fixed text": NaN}', "is empty"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "repeated key"),
        ("a.jsonl", '{"text": ["a"], "fixed text": "b"}', "not of chat messages"),
        ("a.jsonl", '{"text": "a", "fixed text": ' + "[" * 600 + "]" * 600 + "}", "a nested list"),
        ("a.csv", CLEAN + "a,b,c\n", "line 6 has 3 cells"),
        ("a.csv", CLEAN + '"a,b\nc,d\n', "line 6 has a stray quote"),
        ("a.csv", CLEAN * 2, "line 6 repeats the header"),
        ("a.csv", "", "no rows"),
        ("a.csv", "text,fixed text\n", "no rows"),
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8 text.*--encoding"),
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


def test_a_json_document_past_its_limit_when_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(_json_rows, "MAX_DOCUMENT", 1000)
    with pytest.raises(InputError, match="JSON Lines"):
        read(tmp_path, "a.json.gz", gzip.compress(json.dumps(RECORDS * 100).encode()))
    assert read(tmp_path, "a.json", "\n".join(map(json.dumps, RECORDS * 100))) == ROWS * 100
