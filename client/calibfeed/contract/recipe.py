"""What to build: the sources, the tokenizer and the one definition of every option."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any, TypeVar

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.filters import check_filters
from calibfeed.contract.formats import FORMATS
from calibfeed.contract.keywords import checked_keywords
from calibfeed.contract.options import (
    any_string,
    check_options,
    flag,
    json_object,
    one_of,
    one_or_more,
    option,
    positive,
    string,
    strings,
    whole,
)
from calibfeed.contract.table_addresses import table_in

R = TypeVar("R", bound="Recipe")

FITS = ("truncate", "full", "window", "pack", "pack_whole")
UNITS = ("line", "paragraph", "file")
COMPATS = ("auto-round", "gptq")
# These say what a source gives to a mix, so neither a preset nor a flag for all sources sets them.
SHARE_OPTIONS = ("num_samples", "weight")
# These name further texts of a record, which the tokenizer takes together with the first.
PARTNERS = ("text_pair", "target")

_reading = functools.partial(option, in_id="reading")
_choice = functools.partial(option, in_id="choice")


def _globs(name: str, value: Any) -> tuple[str, ...]:
    given = one_or_more(name, value)
    return (given,) if isinstance(given, str) else given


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
    split: str | None = _choice(None, string, "A split string, such as train[:512].")
    config: str | None = _choice(None, string, "A Hub data set's configuration.")
    revision: str | None = _choice(None, string, "A Hub branch, tag or commit.")
    data_files: str | Sequence[str] | None = _choice(None, _globs, "These files of a repository.")
    text: str | None = option(None, string, "The text column, or a pattern of {column} fields.")
    messages: str | Sequence[str] | None = option(None, one_or_more, "The chat's column or paths.")
    tools: str | None = option(None, string, "The column or path of the tools' definitions.")
    text_pair: str | None = option(None, string, "A second text, as for a reranker. Like text.")
    target: str | None = option(None, string, "What an encoder-decoder should write. Like text.")
    join: str | None = option(None, any_string, "Make all records one text, with this between.")
    prompt_only: bool = option(False, flag, "End chats before the last answer, ready to generate.")
    filters: Sequence[Any] | None = option(None, check_filters, "Keep records that meet all.")
    as_chat: bool = option(False, flag, "Wrap plain text as a user turn.")
    system_prompt: str | None = option(None, any_string, "A system turn for chats that have none.")
    format: str | None = _reading(None, one_of(*FORMATS), f"One of {', '.join(FORMATS)}.")
    encoding: str | None = _reading(None, string, "The text encoding.")
    delimiter: str | None = _reading(None, string, "The character between cells.")
    column_names: tuple[str, ...] | None = _reading(None, strings, "A header for a bare table.")
    unit: str = _reading("line", one_of(*UNITS), f"A record of plain text: {', '.join(UNITS)}.")
    field: str | None = _reading(None, string, "The dotted path to the records in a JSON document.")
    num_samples: int | None = option(None, whole(1), "This source's rows in a mix.")
    weight: float | None = option(None, positive(), "This source's share of a mix.")
    concat: bool = option(False, flag, "With compat: join this source's records into full rows.")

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
        is_chat = self.as_chat or self.prompt_only or self.system_prompt is not None
        if self.text and self.tools and not is_chat:
            raise InvalidRequest("tools= needs a chat, and text= gives none. Add as_chat=True.")
        self._check_plain_text(is_chat)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise InvalidRequest(f"delimiter must be one character, not {self.delimiter!r:.80}.")
        if self.column_names == ():
            raise InvalidRequest("column_names must name at least one column.")

    def _check_plain_text(self, is_chat: bool) -> None:
        """Checks the options that are only for plain text."""
        given = [name for name in (*PARTNERS, "join") if getattr(self, name) is not None]
        if given and (is_chat or self.messages or self.tools):
            raise InvalidRequest(f"{given[0]}= is for plain text, and cannot go with a chat.")
        if self.has_partners and self.join is not None:
            raise InvalidRequest(f"A Source takes {given[0]}= or join=, not both.")
        if self.has_partners and self.text is None:
            raise InvalidRequest(f"{given[0]}= needs text=, to say what the model reads first.")

    @property
    def has_partners(self) -> bool:
        """Whether the tokenizer gets a `text_pair` or a `target` with each text."""
        return any(getattr(self, name) is not None for name in PARTNERS)

    @property
    def label(self) -> str:
        """What messages and reports call this source."""
        if isinstance(self.path, Files):
            return self.path.label or self.path.files[0].name
        return "rows" if self.path is None else os.fspath(self.path)


def table_ids(name: str, value: Any) -> tuple[str, ...]:
    """The ids of a table, or of a list of them. Each is a `Dataset`, an id or the start of one."""
    given = value if isinstance(value, (list, tuple, set)) else [value]
    ids = [getattr(table, "id", table) for table in given]
    if strangers := [id for id in ids if not isinstance(id, str) or not id]:
        raise InvalidRequest(
            f"{name} takes tables or their ids, not {strangers[0]!r:.80}. For a recipe, pass what "
            "client.prepare gives."
        )
    return tuple(sorted({string(name, id) for id in ids}))


def _sample(name: str, value: Any) -> Source:
    source = value if isinstance(value, Source) else Source(value)
    if source.num_samples or source.weight or source.concat:
        raise InvalidRequest(
            f"{name} takes no share of the mix. To use a part of it, pass split='train[:100]'."
        )
    return source


@checked_keywords
@dataclass(frozen=True)
class Recipe:
    """Everything that decides a table's rows. `calibfeed.Recipe` adds the ways to store one."""

    source: Any
    _: KW_ONLY
    tokenizer: Any = None  # None only with tables as sources: the first has a copy of its own.
    num_samples: int | None = option(512, whole(1), "Rows, over all ranks.", nullable=True)
    seq_len: int = option(2048, whole(1), "The longest row, in tokens.")
    fit: str = option("truncate", one_of(*FITS), f"How records become rows: {', '.join(FITS)}.")
    shuffle: bool = option(True, flag, "A seeded sample, or the first records in order.")
    seed: int = option(42, whole(0), "The seed of the sample.")
    skip: int = option(0, whole(0), "Leave out so many rows first.")
    min_len: int | None = option(None, whole(0), "Drop rows of fewer tokens.")
    max_token_share: float | None = option(None, positive(1), "The most of a row for one token.")
    dedupe: bool = option(False, flag, "Drop rows that equal an earlier one.")
    loss_mask: str | None = option(None, one_of("assistant"), "'assistant' marks its tokens.")
    chat_template: str | None = option(None, string, "Another chat template.")
    template_kwargs: dict[str, Any] | None = option(None, json_object, "The template's variables.")
    allow_fewer: bool = option(False, flag, "Accept fewer rows than asked for.")
    on_bad_row: str = option("error", one_of("error", "skip"), "'skip' leaves bad records out.")
    trust_remote_code: bool = option(False, flag, "Run the tokenizer's own code.", in_id="nowhere")
    compat: str | None = option(None, one_of(*COMPATS), f"Follow a tool: {', '.join(COMPATS)}.")
    processor_kwargs: dict[str, Any] | None = option(None, json_object, "The processor's options.")
    exclude: tuple[str, ...] = option((), table_ids, "Leave out the records of these tables.")
    like: Source | None = _choice(None, _sample, "Choose rows that resemble this sample.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.tokenizer is None and all(table_in(source.path) for source in self.all_sources):
            object.__setattr__(self, "tokenizer", next((s.path for s in self.sources), None))
        named = isinstance(self.tokenizer, (str, os.PathLike, Files)) and self.tokenizer != ""
        if not named and not hasattr(self.tokenizer, "save_pretrained"):
            raise InvalidRequest(
                "tokenizer must be a Hub id, a folder, or a tokenizer or processor loaded by "
                f"transformers, not {self.tokenizer!r:.80}."
                + " Only a recipe of table:// sources needs none."
                * (self.tokenizer is None)
            )
        if self.min_len is not None and self.min_len > self.seq_len:
            raise InvalidRequest(
                f"min_len={self.min_len} is above seq_len={self.seq_len}, so no row could be kept."
            )
        self._check_mix()
        self._check_fit()
        counted = any(source.num_samples for source in self.sources)
        if self.like and (self.num_samples is None or self.skip or counted):
            raise InvalidRequest(
                "like= chooses num_samples rows from all sources together. So it needs "
                "num_samples, and cannot go with skip (use exclude=) or with a source's own "
                "num_samples (use weight=)."
            )

    @property
    def sources(self) -> tuple[Source, ...]:
        given = self.source if isinstance(self.source, (list, tuple)) else [self.source]
        return tuple(item if isinstance(item, Source) else Source(item) for item in given)

    @property
    def all_sources(self) -> tuple[Source, ...]:
        """All that is read: the sources, and last the sample of `like` if there is one."""
        return (*self.sources, self.like) if self.like else self.sources

    def with_all_sources(self: R, sources: Sequence[Source], **changes: Any) -> R:
        """A copy with these in the place of `all_sources`."""
        own, like = (sources[:-1], sources[-1]) if self.like else (sources, None)
        return replace(self, source=list(own), like=like, **changes)

    def _check_fit(self) -> None:
        """Refuses what cannot go with the options that make rows in their own way."""
        by_paper = self.compat == "gptq"
        if any(source.has_partners for source in self.all_sources):
            self._require("text_pair= and target= keep each record's texts together", FITS[:2])
            if len({source.target is None for source in self.sources}) > 1:
                raise InvalidRequest("Every row of a batch needs labels. Give each source target=.")
        elif by_paper:
            self._require("compat='gptq' cuts its own windows", ("truncate", "window"), "gptq")
            if not self.shuffle or not all(self.num_samples or s.num_samples for s in self.sources):
                raise InvalidRequest(
                    "compat='gptq' draws rows at random and without end, so it needs num_samples "
                    "and shuffle=True."
                )
            if self.dedupe or self.exclude or self.max_token_share:
                raise InvalidRequest(
                    "compat='gptq' keeps every row that it draws, so dedupe, exclude and "
                    "max_token_share cannot apply. For held-out rows, use another split."
                )
        elif any(source.join is not None for source in self.all_sources):
            self._require("join= makes one long text", ("window", "pack"))

    def _require(self, reason: str, fits: Sequence[str], compat: str | None = None) -> None:
        if self.fit not in fits:
            raise InvalidRequest(f"{reason}, so fit must be {' or '.join(map(repr, fits))}.")
        for name, allowed in (("compat", compat), ("loss_mask", None), ("like", None)):
            if getattr(self, name) != allowed:
                raise InvalidRequest(f"{reason}, so {name}= cannot apply. Leave it out.")

    def _check_mix(self) -> None:
        sources = self.sources
        if not sources:
            raise InvalidRequest("A recipe needs at least one source.")
        if self.compat != "auto-round" and any(source.concat for source in sources):
            raise InvalidRequest("concat=True is auto-round's spelling; use fit='pack'.")
        if self.loss_mask and any(source.prompt_only for source in sources):
            raise InvalidRequest("prompt_only leaves out the answer that loss_mask would select.")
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


def described_sources(recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`Recipe.all_sources`, for the resolved recipe in a manifest."""
    return [*recipe["sources"], *filter(None, [recipe.get("like")])]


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
