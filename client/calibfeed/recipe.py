"""What to build: the sources, the tokenizer and every option, each with its default and check."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from dataclasses import field as dataclass_field
from typing import Any

from calibfeed.checks import (
    any_string,
    check_options,
    flag,
    json_object,
    one_of,
    option,
    positive,
    string,
    strings,
    whole,
)
from calibfeed.errors import InvalidRequest
from calibfeed.keywords import checked_keywords

FITS = ("truncate", "full", "window", "pack", "pack_whole")
FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "text")


def check_digest(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InvalidRequest(f"{digest!r:.80} is not a SHA-256 digest in lower-case hexadecimal.")
    return digest


@dataclass(frozen=True)
class File:
    """One file of the caller's, named by content. `local_path` is for an embedded server."""

    name: str
    digest: str
    size: int
    local_path: str = ""
    local_signature: str = dataclass_field(default="", compare=False)

    def __post_init__(self) -> None:
        check_digest(self.digest)
        parts = self.name.replace("\\", "/").split("/")
        if "\0" in self.name or any(part in ("", ".", "..") for part in parts):
            raise InvalidRequest(
                f"The file name {self.name!r:.200} must be relative, with no empty, '.' or '..' "
                "part."
            )


@dataclass(frozen=True)
class Files:
    """A path or object of the caller's as a server sees it. `label` is only for people."""

    label: str
    files: tuple[File, ...]

    def __post_init__(self) -> None:
        if not self.files:
            raise InvalidRequest(f"{self.label or 'A list of files'} has no files.")
        if len({file.name for file in self.files}) < len(self.files):
            raise InvalidRequest(f"{self.label or 'A list of files'} names one file twice.")


@checked_keywords
@dataclass(frozen=True)
class Source:
    """Where records come from, and how to read them.

    `path` is a file, folder or glob on the caller's machine, a preset, a Hub id or a URL. `rows`
    takes its place for strings or dicts in memory, or a `datasets.Dataset`.
    """

    path: str | os.PathLike[str] | Files | None = None
    _: KW_ONLY
    rows: Iterable[str | Mapping[str, Any]] | None = dataclass_field(default=None, repr=False)
    split: str | None = option(None, string)
    config: str | None = option(None, string)
    revision: str | None = option(None, string)
    text: str | None = option(None, string)
    messages: str | None = option(None, string)
    as_chat: bool = option(False, flag)
    system_prompt: str | None = option(None, any_string)
    format: str | None = option(None, one_of(*FORMATS))
    encoding: str | None = option(None, string)
    delimiter: str | None = option(None, string)
    column_names: tuple[str, ...] | None = option(None, strings)
    unit: str = option("line", one_of("line", "paragraph", "file"))
    field: str | None = option(None, string)
    num_samples: int | None = option(None, whole(1))
    weight: float | None = option(None, positive())
    concat: bool = option(False, flag)

    def __post_init__(self) -> None:
        check_options(self)
        if _is_hf_dataset(self.path) and self.rows is None:
            object.__setattr__(self, "rows", self.path)
            object.__setattr__(self, "path", None)
        if (self.path is None) == (self.rows is None):
            raise InvalidRequest("A Source takes either a path or rows=.")
        if self.rows is not None:
            object.__setattr__(self, "rows", _rereadable(self.rows))
        elif not isinstance(self.path, (str, os.PathLike, Files)) or self.path == "":
            raise InvalidRequest(
                "A source must be a path, a name, a Source or a datasets.Dataset, not "
                f"{self.path!r:.80}. For records in memory, pass Source(rows=...)."
            )
        for one, other in (("text", "messages"), ("num_samples", "weight")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise InvalidRequest(f"A Source takes {one}= or {other}=, not both.")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise InvalidRequest(f"delimiter must be one character, not {self.delimiter!r:.80}.")
        if self.column_names == ():
            raise InvalidRequest("column_names must name at least one column.")

    @property
    def label(self) -> str:
        """What messages and reports call this source."""
        if isinstance(self.path, Files):
            return self.path.label or self.path.files[0].name
        return "rows" if self.path is None else os.fspath(self.path)


@checked_keywords
@dataclass(frozen=True)
class Recipe:
    """Everything that decides a table's rows. Every rank passes the same one.

    `source` is a string, a path, a `Source`, a `datasets.Dataset`, or a list of them to mix.
    `tokenizer` is a Hub id, a local folder, or a loaded tokenizer or processor.
    """

    source: Any
    _: KW_ONLY
    tokenizer: Any
    num_samples: int | None = option(512, whole(1), nullable=True)
    seq_len: int = option(2048, whole(1))
    fit: str = option("truncate", one_of(*FITS))
    shuffle: bool = option(True, flag)
    seed: int = option(42, whole(0))
    skip: int = option(0, whole(0))
    min_len: int | None = option(None, whole(0))
    max_token_share: float | None = option(None, positive(1))
    dedupe: bool = option(False, flag)
    loss_mask: str | None = option(None, one_of("assistant"))
    chat_template: str | None = option(None, string)
    template_kwargs: dict[str, Any] | None = option(None, json_object)
    allow_fewer: bool = option(False, flag)
    on_bad_row: str = option("error", one_of("error", "skip"))
    trust_remote_code: bool = option(False, flag)
    compat: str | None = option(None, one_of("auto-round"))
    processor_kwargs: dict[str, Any] | None = option(None, json_object)

    def __post_init__(self) -> None:
        check_options(self)
        named = isinstance(self.tokenizer, (str, os.PathLike, Files)) and self.tokenizer != ""
        if not named and not hasattr(self.tokenizer, "save_pretrained"):
            raise InvalidRequest(
                "tokenizer must be a Hub id, a folder, or a tokenizer or processor loaded by "
                f"transformers, not {self.tokenizer!r:.80}."
            )
        if self.min_len is not None and self.min_len > self.seq_len:
            raise InvalidRequest(
                f"min_len={self.min_len} is above seq_len={self.seq_len}, so no row could be kept."
            )
        self._check_mix()

    @classmethod
    def from_auto_round(
        cls,
        dataset: str = "pile-10k",
        *,
        tokenizer: Any,
        nsamples: int = 128,
        seqlen: int = 2048,
        seed: int = 42,
        **options: Any,
    ) -> Recipe:
        """The recipe for auto-round's `dataset` string, such as "a.jsonl:num=64,mbpp:concat"."""
        from calibfeed.auto_round import auto_round_recipe

        return auto_round_recipe(dataset, tokenizer, nsamples, seqlen, seed, options)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """Reads a YAML or JSON recipe file. Relative paths in it start at its folder."""
        from calibfeed.recipe_files.storage import load_recipe

        return load_recipe(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a recipe file: JSON if the name ends in .json, else YAML."""
        from calibfeed.recipe_files.storage import save_recipe

        save_recipe(self, path)

    @property
    def sources(self) -> tuple[Source, ...]:
        given = self.source if isinstance(self.source, (list, tuple)) else [self.source]
        return tuple(item if isinstance(item, Source) else Source(item) for item in given)

    def _check_mix(self) -> None:
        sources = self.sources
        if not sources:
            raise InvalidRequest("A recipe needs at least one source.")
        if self.compat is None and any(source.concat for source in sources):
            raise InvalidRequest("concat=True is auto-round's spelling; use fit='pack'.")
        if self.num_samples is None:
            if len(sources) > 1 and any(source.weight is not None for source in sources):
                raise InvalidRequest("Weights share out num_samples, so it cannot be None.")
            return
        counted = sum(source.num_samples or 0 for source in sources)
        all_counted = all(source.num_samples is not None for source in sources)
        if counted > self.num_samples or (all_counted and counted != self.num_samples):
            raise InvalidRequest(
                f"The sources' own num_samples add up to {counted}, but the recipe's is "
                f"{self.num_samples}. Make them agree, or pass num_samples=None."
            )


def _is_hf_dataset(value: Any) -> bool:
    """Whether this comes from `datasets`, which the client does not import."""
    return any(kind.__module__.split(".")[0] == "datasets" for kind in type(value).__mro__)


def _rereadable(rows: Any) -> Any:
    if _is_hf_dataset(rows):
        return rows
    if isinstance(rows, (str, bytes, Mapping)) or not isinstance(rows, Iterable):
        raise InvalidRequest(f"rows must be a list of strings or dicts, not {rows!r:.80}.")
    # A recipe may be prepared twice, and a generator would be empty the second time.
    return list(rows) if iter(rows) is rows else rows
