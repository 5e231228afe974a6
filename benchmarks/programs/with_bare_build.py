"""The steps that calibfeed's promises demand of a cold build, and nothing else.

Both sides hash the file while bare gRPC carries it. The server parses, renders and encodes a
sample, checks fastokens, applies the recipe's filter, sees that the template has printed each turn,
hashes each record, and stores the ids whole and durably. It has no worker, cache, limits or report.
"""

import hashlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import msgspec
import numpy as np

from benchmarks.corpora import CHATS
from benchmarks.programs.stopwatch import SEED, SEQ_LEN, TOKENIZER, as_messages, job, time_loader
from calibfeed.contract.digests import file_digest
from calibfeed.prepare.upload import CHUNK_BYTES

_MESSAGE_LIMIT = [("grpc.max_receive_message_length", -1)]
_DOCUMENTS_AT_ONCE = 100
_READ_FOR_A_ROW = 8


def shuffled(records: int) -> list[int]:
    return list(np.random.default_rng(SEED).permutation(records).tolist())


def _serve(options: dict[str, Any], ports: Any) -> None:
    from calibfeed_server.pipeline.items import Chat
    from calibfeed_server.pipeline.records.hashing import record_hashes, record_key
    from calibfeed_server.pipeline.stages.filtering import largest_share
    from calibfeed_server.pipeline.tokenizer.loading import load_tokenizer
    from calibfeed_server.pipeline.tokenizer.omissions import omitted_parts
    from calibfeed_server.pipeline.tokenizer.plain_chats import PlainRenderer
    from calibfeed_server.runtime import allocator, hidden_torch
    from calibfeed_server.runtime.settings import MIB, Settings
    from calibfeed_server.sources.formats.lines import whole_lines
    from calibfeed_server.store.scratch import sync

    folder, count = Path(options["folder"]), options["num_samples"]
    hidden_torch.hide()
    allocator.keep_freed_memory(16 * MIB, 32 * MIB)
    loaded = load_tokenizer(TOKENIZER, revision=None, trust_remote_code=False, settings=Settings())
    template = PlainRenderer(loaded.reference.chat_template, loaded.reference.special_tokens_map)
    engine = loaded.fast
    assert engine
    engine.encode(["Ready?", "Ready."])
    shuffled(0)  # NumPy imports its generators at their first use.

    def encoded(texts: list[str]) -> list[Any]:
        pairs = zip(texts, engine.encode(texts), strict=True)
        return [(loaded.encode([text])[0] if ids is None else ids)[:SEQ_LEN] for text, ids in pairs]

    def rendered(chat: Chat) -> str:
        return str(template.render(chat.messages, False))

    def is_varied(ids: Any) -> bool:
        return bool(largest_share(ids) <= options["max_token_share"])

    def chats(records: Iterator[Any]) -> tuple[list[Any], list[Any]]:
        read = [Chat(as_messages(one["conversations"])) for one in itertools.islice(records, count)]
        texts = list(map(rendered, read))
        assert not any(map(omitted_parts, read, texts, itertools.repeat(rendered)))
        return encoded(texts), read

    def documents(records: Iterator[Any]) -> tuple[list[Any], list[Any]]:
        """Only full rows are kept, so records are read about a group of checks at a time."""
        rows: list[Any] = []
        contents: list[str] = []
        while wanted := min(_READ_FOR_A_ROW * (count - len(rows)), _DOCUMENTS_AT_ONCE):
            texts = [next(records)["text"] for _ in range(wanted)]
            for text, ids in zip(texts, encoded(texts), strict=True):
                if len(ids) == SEQ_LEN and len(rows) < count and is_varied(ids):
                    rows.append(ids)
                    contents.append(text)
        return rows, contents

    def stored(pieces: Iterator[bytes], file: Any, digest: Any) -> Iterator[bytes]:
        with ThreadPoolExecutor(1) as hashing:
            for piece in pieces:
                hashing.submit(digest.update, piece)
                file.write(piece)
                yield piece

    def build(pieces: Iterator[bytes], _: Any) -> bytes:
        with (folder / "upload").open("w+b", buffering=0) as file:
            blocks = whole_lines(stored(pieces, file, upload := hashlib.sha256()), lambda *_: None)
            spans = np.concatenate([own[:, 1::-1] + np.array([0, at]) for at, _, own in blocks])
            lines = (os.pread(file.fileno(), *spans[at]) for at in shuffled(len(spans)))
            found = map(msgspec.json.decode, lines)
            rows, contents = chats(found) if options["source"].endswith(CHATS) else documents(found)
        hashes = record_hashes([record_key("", at, each) for at, each in enumerate(contents)])
        table = np.concatenate([list(map(len, rows)), *rows], dtype=np.int32)
        with (draft := folder / "draft").open("wb", buffering=0) as file:
            file.write(b"".join([table.data, hashes.data, hashlib.sha256(table.data).digest()]))
            os.fsync(file.fileno())
        draft.rename(folder / "table")
        sync(folder)
        return upload.digest() + table.astype(np.uint16).tobytes()

    methods = {"Build": grpc.stream_unary_rpc_method_handler(build)}
    handler = grpc.method_handlers_generic_handler("Bare", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def _batches(source: Path, count: int, port: int, as_tensor: Any) -> Iterator[Any]:
    with (
        grpc.insecure_channel(f"127.0.0.1:{port}", _MESSAGE_LIMIT) as channel,
        source.open("rb") as file,
    ):
        call = channel.stream_unary("/Bare/Build").future(iter(lambda: file.read(CHUNK_BYTES), b""))
        digest, answer = bytes.fromhex(file_digest(source)), call.result()
    assert answer.startswith(digest)
    lengths, ids = np.split(np.frombuffer(answer, np.uint16, offset=len(digest)), [count])
    for row in np.split(ids, np.cumsum(lengths)[:-1]):
        wide = row.astype(np.int64)[None]
        yield {"input_ids": as_tensor(wide), "attention_mask": as_tensor(np.ones_like(wide))}


if __name__ == "__main__":
    import grpc._channel
    import torch

    options, context = job(), multiprocessing.get_context("spawn")
    source, count, ports = Path(options["source"]), options["num_samples"], context.Queue()
    context.Process(target=_serve, args=(options, ports), daemon=True).start()
    port = ports.get(timeout=300)
    time_loader(lambda: _batches(source, count, port, torch.from_numpy))
