"""What a worker does for a live table: it loads the tokenizer, or turns one put into a part."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibfeed.contract.options import changed_options
from calibfeed.contract.recipe import Recipe, Source
from calibfeed.contract.wire.puts import BareRows, join_tokens, malformed
from calibfeed_server.builds.identity import ResolvedTokenizer
from calibfeed_server.builds.tokenizers import loaded_tokenizer
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.formats.base import BadRecord
from calibfeed_server.sources.formats.json_values import parse_json
from calibfeed_server.store.record_hashes import read_hashes
from calibfeed_server.store.table import TABLE_FILE, TableWriter

_WHERE = "The put's"


@dataclass(frozen=True)
class Records:
    """What a caller has sent: lines with their tokens, or bare ids."""

    key: str
    source: Source
    lines: bytes = b""
    tokens: bytes = b""
    bare: BareRows | None = None
    note: str = ""


@dataclass(frozen=True)
class _WithTokenizer:
    tokenizer: ResolvedTokenizer
    folder: Path

    @property
    def tokenizer_key(self) -> str:
        return self.tokenizer.key


class OpenTask(_WithTokenizer):
    """Describes the tokenizer, and writes its copy for decoding into `folder`."""

    def run(self, access: Access, link: object) -> dict[str, Any]:
        from calibfeed_server.pipeline.tokenizer.decoding import TOKENIZER_FILE

        tokenizer = loaded_tokenizer(self.tokenizer, self.folder / "tokenizer", access)
        if tokenizer.compressed:
            (self.folder / TOKENIZER_FILE).write_bytes(tokenizer.compressed)
        return {
            "fingerprint": tokenizer.fingerprint,
            "model": tokenizer.model,
            "is_processor": tokenizer.processor is not None,
            "copies": [TOKENIZER_FILE] * bool(tokenizer.compressed),
        }


@dataclass(frozen=True)
class PutTask(_WithTokenizer):
    """Writes the body of a part into `folder`, under a table's name: its rows, then its hashes."""

    recipe: Recipe  # Its one source has the put's options.
    position: str  # What the positions of its records are hashed with.
    records: Records
    seen: frozenset[bytes]  # The digests of samples that the table is known to have.
    excluded: Sequence[Path]

    def run(self, access: Access, link: object) -> dict[str, Any]:
        # Imported here, because the server process imports this module too.
        from calibfeed_server.pipeline.build import Input, Output, build_rows
        from calibfeed_server.pipeline.stages.base import RowRules
        from calibfeed_server.sources.records import from_records

        tokenizer = loaded_tokenizer(self.tokenizer, self.folder / "tokenizer", access)
        recipe, settings, path = self.recipe, access.settings, self.folder / TABLE_FILE
        stream = from_records(self._records(settings), _WHERE, self.position)
        hashes, seen = bytearray(), set(self.seen)
        masked, packed = recipe.loss_mask is not None, tokenizer.processor is not None
        with TableWriter(path, settings, loss_mask=masked, packed=packed) as writer:
            built = build_rows(
                recipe,
                [Input(recipe.sources[0], stream, RowRules())],
                tokenizer,
                settings,
                Output(writer, hashes.extend),
                excluded=list(map(read_hashes, self.excluded)),
                seen=seen,
                allow_empty=True,
            )
        with path.open("ab") as file:
            file.write(hashes)
        return {
            **dataclasses.asdict(built),
            "fingerprint": tokenizer.fingerprint,
            "hash_bytes": len(hashes),
            "digests": sorted(digest.hex() for digest in seen - self.seen),
        }

    def _records(self, settings: Settings) -> list[Any]:
        if self.records.bare is not None:
            return self.records.bare.records()
        lines = enumerate(self.records.lines.splitlines(), 1)
        records = list(
            join_tokens((_parsed(*line, settings) for line in lines), self.records.tokens)
        )
        if not changed_options(self.recipe.sources[0]):
            return records
        # Patterns and filters look at plain values.
        return [
            {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in record.items()}
            for record in records
        ]


def _parsed(number: int, line: bytes, settings: Settings) -> Any:
    """One line of a put, under the limits that a file's records have."""
    where = f"{_WHERE} record {number}"
    settings.enforce("max_record_bytes", len(line), where)
    try:
        return parse_json(line.decode(), where, settings)
    except (BadRecord, UnicodeDecodeError) as error:
        raise malformed(f"line {number} cannot be read: {error}") from None
