"""Files as people, editors and spreadsheets save them."""

import codecs
import json
import logging
import re

import pytest

from calibfeed import Client, Recipe, Source
from calibfeed.errors import InvalidRequest
from harness.models import GPT2

CLEAN = 'text,label\nLe café d’été,007\n"a, ""b""\nc",NA\n 1.50 ,\n'
ROWS = [
    {"text": "Le café d’été", "label": "007"},
    {"text": 'a, "b"\nc', "label": "NA"},
    {"text": " 1.50 ", "label": ""},
]
TEXTS = {
    "a.csv": (CLEAN, ROWS),
    "a.jsonl": ('"Le café"\n"d’été"\n', ["Le café", "d’été"]),
    "a.json": ('[\n"Le café",\n"d’été"]\n', ["Le café", "d’été"]),
    "a.txt": ("Le café\nd’été\n", ["Le café", "d’été"]),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", TEXTS)
def test_encodings_and_line_ends_change_nothing(bench, name, newline):
    text, expected = TEXTS[name]
    text = text.replace("\n", newline)
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    for data in (*map(text.encode, encodings), codecs.BOM_UTF16_BE + text.encode("utf-16-be")):
        assert bench.both_ways({name: data}) == expected
    assert bench.both_ways({name: text.encode("mac_roman")}, encoding="mac_roman") == expected


def test_reading_as_windows_1252_is_noted(bench):
    assert bench.values({"a.txt": "Größe: 5 €".encode("cp1252")}) == ["Größe: 5 €"]
    assert "Windows-1252" in bench.stream.notes.shown()[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела", "cp1251"),
        ("Příliš žluťoučký kůň", "cp1250"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("今天的天气很好，我们去公园", "gb18030"),
        ("今日はいい天気ですね", "shift_jis"),
        ("Le café d’été à Noël", "mac_roman"),
    ],
)
def test_an_unclear_code_page_asks_for_encoding(bench, text, encoding):
    files = {"a.txt": f"{text}\n".encode(encoding)}
    with pytest.raises(InvalidRequest, match=r"a\.txt is not UTF-8.*encoding="):
        bench.records(files)
    assert bench.both_ways(files, encoding=encoding) == [text]


def test_each_file_read_as_windows_1252_gets_a_warning(server, tmp_path, caplog):
    def warnings(**options):
        caplog.clear()
        recipe = Recipe(Source(tmp_path, **options), tokenizer=GPT2, num_samples=None, seq_len=16)
        Client(server.address).prepare(recipe)
        return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]

    (tmp_path / "ascii.txt").write_text("Plain words")
    (tmp_path / "french.txt").write_text("Le café d’été", "cp1252")
    (tmp_path / "turkish.txt").write_text("Bugün hava çok güzel değil mi", "cp1254")
    french, turkish = warnings()
    assert re.search(r"french\.txt .*Windows-1252.*encoding=", french)
    assert re.search(r"turkish\.txt .*Windows-1252.*encoding=", turkish)
    assert warnings(encoding="cp1254") == []


WESTERN = [
    "élève éméché été",
    "«\xa0Ça va\xa0?\xa0»",
    "Größe: 5 €, Öl und Ärger",
    "¿Qué? ¡Hola, señor!",
    "ação",
    "perché è così",
    "Øl på åen",
    "Hyvää päivää, älä jää",
    "één ideeën",
    "“Hi” – it’s £5, 20°C, © Acme®…",
    "€",
]


@pytest.mark.parametrize("times", [1, 6000])
@pytest.mark.parametrize("text", WESTERN)
def test_western_files_are_read_whether_short_or_long(bench, text, times):
    assert bench.values({"a.txt": f"{text}\n".encode("cp1252") * times}, 1) == [text]


def test_the_first_byte_that_is_not_ascii_may_lie_far_into_the_file(bench):
    start = (b"x" * 50_000 + b"\n") * 30
    assert bench.both_ways({"a.txt": start + b"caf\xe9"})[-1] == "café"
    with pytest.raises(InvalidRequest, match="encoding="):
        bench.records({"a.txt": start + "Привет, как дела".encode("cp1251")})
    *_, bad, last = bench.both_ways({"a.txt": b"a\xe9b\n" + start + b"\xff\n" + "été".encode()})
    assert ("not valid UTF-8" in bad, last) == (True, "été")


def test_a_byte_that_windows_1252_lacks_spoils_only_its_record_beyond_the_sample(bench):
    records = bench.records({"a.txt": (b"caf\xe9 " * 9999 + b"\n") * 15 + b"a\x81b\nc"})
    assert [at for at, record in enumerate(records) if record.problem] == [15]


def test_a_stray_byte_spoils_only_its_record(bench):
    first, bad, last = bench.both_ways({"a.txt": "été\n".encode() + b"a\xe9b\nc"})
    assert (first, last) == ("été", "c")
    assert "not valid UTF-8" in bad
    lone = "a\nb\ud800c\nd".encode("utf-16", "surrogatepass")
    assert [bool(r.problem) for r in bench.records({"a.txt": lone})] == [False, True, False]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace("a;", "a,"),
        CLEAN.replace(",", "\t").replace("a\t", "a,"),
        CLEAN.replace(",", "|").replace("a|", "a,"),
        "sep=;\r\n" + CLEAN.replace(",", ";").replace("a;", "a,"),
        "My export\n\n" + CLEAN,
        "My export,\n,\n" + CLEAN,
        "Exported,2024-01-05\nOwner,Support\n\n" + CLEAN,
        "\n\n" + CLEAN + '\n,\n"",""\n',
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace("label\n", "label,,\n").replace("007", "007,,"),
        CLEAN.replace("007\n", "007\n\ufefftext,label\n"),
        CLEAN.replace(",label", ", label").replace(",007", ", 007").replace(",NA", ', "NA"'),
        CLEAN.removesuffix("\n"),
        CLEAN + "\x1a",
    ],
)
def test_tables_as_people_save_them_give_the_same_cells(bench, text):
    assert bench.both_ways({"a.csv": text}) == ROWS


def test_header_names_are_handed_over_as_typed(bench):
    assert bench.values({"a.csv": ", Text \n0,a\n"}) == [{"column 1": "0", " Text ": "a"}]


def test_with_one_column_a_comma_is_text(bench):
    files = {"a.csv": 'text\nHello, you\nWell, then\n"Quoted, too"\n'}
    assert [r["text"] for r in bench.values(files)] == ["Hello, you", "Well, then", "Quoted, too"]


def test_quotes_in_a_table_written_without_quoting_stay(bench):
    files = {"a.tsv": 'text\tn\n"Hello" she said\t1\n"Never closed\t2\n5" nail\t3\n'}
    expected = ['"Hello" she said', '"Never closed', '5" nail']
    assert [row["text"] for row in bench.both_ways(files)] == expected


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello there she said', "second row", 'he is 5 ft 10"', "fourth"],
        ['"Hello there."', 'A 5" nail'],
    ],
)
def test_no_rows_merge_in_a_table_without_quoting(bench, texts):
    files = {"a.tsv": "text\tn\n" + "".join(f"{text}\t1\n" for text in texts)}
    assert [row["text"] for row in bench.both_ways(files)] == texts


@pytest.mark.parametrize(("name", "tail"), [("a.tsv", "\tx"), ("a.csv", "")])
def test_real_sentences_written_without_quoting_stay_as_typed(bench, data_dir, name, tail):
    records = (data_dir / "prose" / "c4_sample.jsonl").read_bytes().splitlines()
    lines = [line for record in records for line in json.loads(record)["text"].split("\n")]
    texts = [part for line in lines for part in line.split(". ") if re.search(r"\w", part)]
    texts = [text for text in texts if "\t" not in text and "\r" not in text]
    files = {name: "".join(f"{text}{tail}\n" for text in ["text", *texts])}
    assert [row["text"] for row in bench.values(files)] == texts


def test_a_label_that_is_a_known_name_does_not_make_its_row_the_header(bench):
    files = {"a.csv": "utterance,kind\nhello there,\nhi,\nprint it,code\nfoo bar,chat\nx y,chat\n"}
    assert [row["utterance"] for row in bench.values(files)][::4] == ["hello there", "x y"]
    files = {"a.csv": "text,How do I reset my password?\nvoice,I like it a lot.\n"}
    with pytest.raises(InvalidRequest, match="no header"):
        bench.records(files)
    assert len(bench.values(files, text="text")) == 1


def test_a_mark_in_joined_text_files_is_not_text(bench):
    assert bench.both_ways({"a.txt": "\ufeffa\n\ufeffb\n"}) == ["a", "b"]


def test_a_broken_row_is_one_bad_record_and_swallows_no_others(bench):
    records = bench.records({"a.csv": 'text,n\na,1\n"open,2\nb,3\nc,too,many\n"d",5\n'})
    assert [r.where for r in records if r.problem] == ["a.csv line 3", "a.csv line 5"]
    assert [r.value["text"] for r in records if not r.problem] == ["a", "b", "d"]


@pytest.mark.parametrize("row", ["How many eggs?\t18", "a cat sat\t3", "It rains.\tweather"])
def test_a_table_without_a_header_asks_for_column_names(bench, row):
    files = {"a.tsv": f"{row}\n{row}\n"}
    with pytest.raises(InvalidRequest, match=r"no header: line 1.*column_names="):
        bench.records(files)
    expected = dict(zip("qa", row.split("\t"), strict=True))
    assert bench.both_ways(files, column_names=["q", "a"]) == [expected] * 2


def test_an_unclear_separator_asks_for_delimiter(bench):
    files = {"a.csv": "a;b|c\nd;e|f\n"}
    with pytest.raises(InvalidRequest, match="Pass delimiter="):
        bench.records(files)
    assert bench.values(files, delimiter="|") == [{"a;b": "d;e", "c": "f"}]


def test_two_columns_of_one_name_are_refused(bench):
    with pytest.raises(InvalidRequest, match="2 columns named 'text'"):
        bench.records({"a.csv": "text,text\na,b\n"})
