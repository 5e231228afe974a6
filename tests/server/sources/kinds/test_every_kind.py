"""What holds for every member of the table of source kinds."""

import hashlib

import pytest

from calibfeed.errors import InvalidRequest, NotFound
from calibfeed_server.sources.kinds import web
from calibfeed_server.sources.kinds.table import KINDS
from calibfeed_server.sources.resolving import resolve
from harness.certificates import make_certificates
from harness.sources import jsonl
from harness.web import WebServer

ROWS = [{"text": "one"}, {"text": "zwei ü"}, {"text": "三"}]

# A case puts bytes in a place of its kind, as `train.jsonl`. It yields the function that does so
# and returns the source, and a source that does not exist.


def callers_files(request, folder):
    yield lambda data: {"train.jsonl": data}, "train.jsonl"


def data_root(request, folder):
    def put(data):
        (folder / "train.jsonl").write_bytes(data)
        return "data://train.jsonl"

    yield put, "data://absent.jsonl"


def http(request, folder, certificates=None):
    def put(data):
        site.pages["/train.jsonl"] = data
        return f"{site.url}/train.jsonl"

    with WebServer(certificates) as site:
        yield put, f"{site.url}/absent.jsonl"


def https(request, folder):
    certificates = make_certificates(folder / "certificates")
    request.getfixturevalue("monkeypatch").setenv("SSL_CERT_FILE", str(certificates.ca))
    web._client.cache_clear()
    yield from http(request, folder, certificates)
    web._client.cache_clear()


def hub(request, folder):
    site = request.getfixturevalue("hub")

    def put(data):
        site.publish("org/data", {"train.jsonl": data})
        return "hf://org/data"

    yield put, "hf://org/absent"


def modelscope(request, folder):
    site = request.getfixturevalue("modelscope")

    def put(data):
        site.publish("datasets/org/data", {"train.jsonl": data})
        return "ms://org/data"

    yield put, "ms://org/absent"


def s3(request, folder):
    server = request.getfixturevalue("s3")
    for name, value in server.env.items():
        request.getfixturevalue("monkeypatch").setenv(name, value)
    url, store = server.new_prefix()

    def put(data):
        store.put("train.jsonl", data)
        return f"{url}/train.jsonl"

    yield put, f"{url}/absent.jsonl"


CASES = {
    None: callers_files,
    "data": data_root,
    "http": http,
    "https": https,
    "hf": hub,
    "ms": modelscope,
    "s3": s3,
}


# A table holds tokens and no file of records. tests/client/test_table_sources.py is its test.
OF_FILES = [kind for kind in KINDS if kind != "table"]


@pytest.fixture(
    params=[pytest.param(kind, marks=[pytest.mark.slow] * (kind == "s3")) for kind in OF_FILES]
)
def case(request, tmp_path):
    assert request.param in CASES, f"The source kind {request.param} needs a case in this file."
    yield from CASES[request.param](request, tmp_path)


@pytest.fixture
def bench(bench, tmp_path):
    return bench.having(embedded=True, data_root=tmp_path, revision_seconds=0)


def test_the_records_are_those_of_the_bytes(bench, case):
    put, _ = case
    assert bench.both_ways(put(jsonl(ROWS))) == ROWS
    assert bench.values(put(jsonl(ROWS)), split="train[1:]") == ROWS[1:]


def test_the_identity_is_stable_and_follows_the_content(bench, case):
    put, _ = case
    first, same, other, again = (
        bench.resolve(put(jsonl(rows))).identity for rows in (ROWS, ROWS, ROWS[::-1], ROWS)
    )
    assert first == same == again != other


def test_the_exact_source_has_the_same_identity(bench, case):
    put, _ = case
    resolved = bench.resolve(put(jsonl(ROWS)), split="train[:2]", encoding="UTF8")
    again = resolve(resolved.exact, bench.access)
    assert again.identity == resolved.identity
    assert [record.value for record in bench.read(again)] == ROWS[:2]


def test_a_format_that_was_asked_for_is_part_of_the_identity(bench, case):
    put, _ = case
    given = put(b'[\n{"text": "a"},\n{"text": "b"}\n]\n')
    assert bench.values(given) == [{"text": "a"}, {"text": "b"}]
    assert any(record.problem for record in bench.records(given, format="jsonl"))
    assert bench.resolve(given).identity != bench.resolve(given, format="jsonl").identity


def test_what_is_missing_is_not_found(bench, case):
    put, absent = case
    put(jsonl(ROWS))
    with pytest.raises(NotFound):
        bench.records(absent)


def test_an_unknown_scheme_is_told_the_known_ones(bench):
    with pytest.raises(InvalidRequest) as raised:
        bench.resolve("gs://bucket/a.jsonl")
    assert all(f"{scheme}://" in str(raised.value) for scheme in KINDS if scheme)


def test_the_identity_of_files_keeps_its_stored_shape(bench):
    """Cached tables are found by ids that are computed from it."""
    file = {"digest": hashlib.sha256(b"a").hexdigest(), "format": "text"}
    identity = bench.resolve({"a.txt": "a"}, split="train[:1]", encoding="UTF8").identity
    assert identity == {"parts": [{"files": [file], "rows": "[:1]"}], "encoding": "utf-8"}
