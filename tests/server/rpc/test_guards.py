"""What a caller may not ask of a server that is not its own."""

import hashlib
import random
import re

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

import calibfeed
from calibfeed.v1 import dataset_pb2
from harness.jobs import all_of, prepare_request, raw_stub, raw_upload, stored_files, token_file
from harness.models import SMOL

DATA = b'{"text": "one two three"}\n{"text": "four"}\n'


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code().name, caught.value.details()


def test_a_path_on_the_servers_machine_is_not_read(server, tmp_path):
    (tmp_path / "private.jsonl").write_bytes(DATA)
    in_place = prepare_request(DATA)
    in_place.recipe.sources[0].location.files.files[0].local_path = str(tmp_path / "private.jsonl")
    by_name = prepare_request(DATA, sources=[{"location": {"name": f"{tmp_path}/private.jsonl"}}])
    as_tokenizer = prepare_request(DATA, tokenizer={"name": str(tmp_path)})
    with raw_stub(server) as stub:
        assert "Only an embedded server" in refusal(lambda: stub.Prepare(in_place))[1]
        for request in (by_name, as_tokenizer):
            code, _ = refusal(lambda request=request: stub.Prepare(request))
            assert code in ("INVALID_ARGUMENT", "NOT_FOUND")


@pytest.mark.parametrize("name", ["../x.json", "/x.json", "a/../../x", "a\\..\\x", "", "a\0b"])
def test_a_file_name_cannot_lead_out_of_its_folder(server, name):
    file = {"name": name, "digest": hashlib.sha256(DATA).hexdigest(), "size": len(DATA)}
    request = prepare_request(DATA, tokenizer={"files": {"files": [file]}})
    with raw_stub(server) as stub:
        code, message = refusal(lambda: stub.Prepare(request))
    assert (code, "must be relative" in message) == ("INVALID_ARGUMENT", True)


def test_remote_code_is_only_for_listed_repositories(start_server):
    listed = prepare_request(DATA, trust_remote_code=True)
    other = prepare_request(DATA, trust_remote_code=True, tokenizer={"name": "someone/else"})
    own_files = prepare_request(DATA, trust_remote_code=True)
    own_files.recipe.tokenizer.CopyFrom(own_files.recipe.sources[0].location)
    with raw_stub(start_server(allow_remote_code=SMOL)) as stub:
        assert list(stub.Prepare(listed))[-1].HasField("missing")
        for request in (other, own_files):
            assert "--allow-remote-code" in refusal(lambda r=request: stub.Prepare(r))[1]


def test_an_option_of_a_newer_client_is_refused_not_ignored(server):
    request = prepare_request(DATA)
    request.recipe.MergeFromString(b"\xc0\x3e\x01")  # Field 1000 = 1.
    with raw_stub(server) as stub:
        assert "Upgrade the server" in refusal(lambda: stub.Prepare(request))[1]


def test_limits_on_requests_name_their_flags(start_server, tmp_path):
    server = start_server(max_seq_len=64, max_upload_bytes=1000)
    client = calibfeed.Client(server.address)
    token_file(tmp_path / "rows.jsonl")
    with pytest.raises(calibfeed.LimitExceeded, match=r"seq_len=65 .* --max-seq-len"):
        client.prepare(all_of(tmp_path / "rows.jsonl", seq_len=65))
    with pytest.raises(calibfeed.LimitExceeded, match=r"rows\.jsonl.* --max-upload-bytes"):
        client.prepare(all_of(tmp_path / "rows.jsonl", seq_len=64))
    with raw_stub(server) as stub, pytest.raises(grpc.RpcError, match="--max-upload-bytes"):
        raw_upload(stub, bytes(1001))
    assert stored_files(server.cache_dir) == []


WORDS = ["", "x", "text", "{text}", "{", "pack", "pack_whole", "window", "full", "assistant"]
WORDS += ["skip", "auto-round", "csv", "json", "parquet", "file", "utf-16", "hex", "train[:1]"]
WORDS += ["\0", "é" * 3000, "{}", "[1]", '{"a": NaN}', '{"tokenize": 1}', "[" * 5000, "{{ x.y.z }}"]
NUMBERS = [0, 1, 2, 3, 2**31, 2**63 - 1, 2**63, 2**64 - 1]
FLOATS = [0.0, 0.5, -1.0, 1e308, 5e-324, float("inf"), float("nan")]


def scramble(message, rng):
    field = rng.choice([field for field in message.DESCRIPTOR.fields if not field.message_type])
    values = {
        FieldDescriptor.TYPE_STRING: WORDS,
        FieldDescriptor.TYPE_UINT64: NUMBERS,
        FieldDescriptor.TYPE_DOUBLE: FLOATS,
        FieldDescriptor.TYPE_BOOL: [False, True],
    }[field.type]
    repeated = hasattr(getattr(message, field.name), "extend")
    value = rng.sample(values, 2) if repeated else rng.choice(values)
    message.MergeFrom(type(message)(**{field.name: value}))


def outcome(call):
    try:
        list(call())
    except grpc.RpcError as error:
        kind = dict(error.trailing_metadata()).get("calibfeed-error")
        assert kind not in (None, "CalibfeedError"), error.details()
        return kind
    return "ok"


def test_scrambled_recipes_end_in_a_table_or_a_typed_error(server):
    rng, outcomes = random.Random(0), set()
    with raw_stub(server) as stub:
        for _ in range(300):
            raw_upload(stub, DATA)
            request = prepare_request(DATA)
            recipe = request.recipe
            if rng.random() < 0.3:
                recipe.sources.append(recipe.sources[0])
            for _ in range(rng.randint(1, 3)):
                source = rng.choice(recipe.sources)
                scramble(rng.choice([recipe, recipe, source, source.location.files.files[0]]), rng)
            try:
                outcomes.add(outcome(lambda request=request: stub.Prepare(request)))
            except AssertionError as error:
                raise AssertionError(f"{request!s:.2000}") from error
    assert outcomes >= {"ok", "InvalidRequest", "NotEnoughData", "LimitExceeded"}


def test_scrambled_ids_and_bytes_end_in_a_typed_error(server):
    rng = random.Random(0)
    with raw_stub(server) as stub:
        for word in WORDS:
            request = dataset_pb2.GetDatasetRequest(id=word)
            could_be_name = re.fullmatch(r"[a-z][a-z0-9_-]*", word)
            expected = "NotFound" if could_be_name else "InvalidRequest"
            assert outcome(lambda r=request: [stub.GetDataset(r)]) == expected
    with grpc.insecure_channel(server.address) as channel:
        prepare = channel.unary_stream("/calibfeed.v1.CalibfeedService/Prepare")
        for _ in range(50):
            data = rng.randbytes(rng.randint(0, 40))
            assert outcome(lambda data=data: prepare(data)) == "InvalidRequest"
