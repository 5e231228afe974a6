"""`compat="auto-round"`: that tool's order, text, chats, joining and filter."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.recipe import Files, Recipe, Source
from calibfeed_server.compat.rules import Rules
from calibfeed_server.pipeline.items import BadRecord, Chat, Document, Dropped, Origin
from calibfeed_server.pipeline.records.chats import OPENING_ROLES
from calibfeed_server.pipeline.records.columns import Columns
from calibfeed_server.pipeline.records.forms import texts
from calibfeed_server.pipeline.records.forms.base import Found, Survey
from calibfeed_server.pipeline.samples import Fitted, Samples
from calibfeed_server.pipeline.stages import fitting, packing
from calibfeed_server.pipeline.stages.base import ArrayStage, Context, Stage
from calibfeed_server.pipeline.stages.rendering import Render, checked_text
from calibfeed_server.sources.records import Pick, Positions, Record, as_picks, parsed
from calibfeed_server.sources.sampling import orders
from calibfeed_server.sources.sampling.segments import Segment


class _Loader(NamedTuple):
    """What auto-round's code does with one of its built-in data sets."""

    order: str = "python"
    records: int | None = None  # It reads no more than these.
    grows: bool = False  # It reads as many records as rows are asked for, if that is more.
    joins_records: bool = False
    joins_turns: bool = False


_ULTRACHAT = _Loader("stream", 20_000, joins_turns=True)
# auto-round knows these by name, so a copy of one under another name is not the same source.
_LOADERS = {
    "neelnanda/pile-10k": _Loader("numpy"),
    "madao33/new-title-chinese": _Loader("numpy"),
    "audiocaps": _Loader("captions"),
    "huggingfacefw/fineweb-edu": _Loader("stream", 10_000, grows=True),
    "ai-modelscope/fineweb-edu": _Loader("start, then numpy", 10_000, grows=True),
    "baai/cci3-hq": _Loader("stream", 10_000),
    "nvidia/opencodeinstruct": _Loader("stream, then python", 10_000, joins_records=True),
    "huggingfaceh4/ultrachat_200k": _ULTRACHAT,
    "swift/ultrachat_200k": _ULTRACHAT,
    "openbmb/ultra-fineweb": _Loader("stream", 20_000),
}
_ROUND_ENDS = [1024 * 4**step for step in range(12)]
# The defaults of `IterableDataset.shuffle` in datasets 5.2.
_BUFFER = 1000
_LANES = 10


class AutoRound(Rules):
    any_keys_are_ids = True

    @property
    def _loader(self) -> _Loader:
        return _LOADERS.get(self.resolved.name.lower(), _Loader())

    def identity(self) -> dict[str, Any]:
        own = self._loader != _Loader() and list(self._loader)
        facts = {"auto_round_order": own, "trimmed": _is_local(self.resolved.source)}
        return {name: value for name, value in facts.items() if value}

    def shuffled(self, segments: Sequence[Segment], recipe: Recipe) -> tuple[Iterator[Pick], str]:
        loader, seed = self._loader, recipe.seed
        if loader.records:
            rows = self.resolved.source.num_samples or recipe.num_samples or 0
            most = max(loader.records, rows if loader.grows else 0)
            words = f"auto-round's shuffle of {most:,} streamed records; not uniform over all"
            return _streamed(segments, seed, loader.order, most), words

        def order(total: int) -> list[Positions]:
            return np.split(_permutation(total, seed, loader.order), _ROUND_ENDS)

        captions = loader.order == "captions"
        records = _captions(segments, seed) if captions else orders.at_positions(segments, order)
        return records, "auto-round's shuffle"

    def fit(self, recipe: Recipe, source: Source) -> str:
        """auto-round keeps only full rows. With `concat` it cuts records, and then joins them."""
        if recipe.loss_mask is not None:
            raise InvalidRequest("compat='auto-round' has no loss masks. Leave one of the two out.")
        if source.concat or self._loader.joins_records:
            return "truncate"
        return "full" if recipe.fit == "truncate" else recipe.fit

    def stages(self, usual: Sequence[type[Stage]], source: Source) -> Sequence[type[Stage]]:
        own: dict[type[Stage], type[Stage]] = {Render: _Render}
        if self._loader.joins_turns and not source.text:
            own[Render] = _JoinTurns
        if source.concat or self._loader.joins_records:
            own |= {fitting.EndInEos: _Unframe, packing.Pack: _Concat}
        return [own.get(stage, stage) for stage in usual]

    def judge(self, rows: Fitted) -> Fitted:
        """Rejects a row that is over half one token. Like auto-round, it counts only the last."""
        repetitive = (
            len(ids) > 2 and int(np.count_nonzero(ids == ids[-1])) > len(ids) // 2
            for ids in rows.ids.split()
        )
        return rows.reject(repetitive, "repetitive")


def _permutation(total: int, seed: int, order: str) -> Positions:
    """The shuffle of `datasets.Dataset`, which is NumPy's, or else that of Python's lists."""
    if order.endswith("numpy"):
        return np.random.default_rng(seed).permutation(total)
    positions = list(range(total))
    random.Random(seed).shuffle(positions)
    return np.array(positions, np.int64)


def _streamed(segments: Sequence[Segment], seed: int, order: str, most: int) -> Iterator[Pick]:
    """The first `most` records of the files or of their shuffled stream, perhaps shuffled again."""
    first, _, again = order.partition(", then ")
    stream = _shuffled_stream(segments, seed) if first == "stream" else orders.in_order(segments)
    records = itertools.islice(stream, most)
    if again:
        held = list(records)
        yield from (held[at] for at in _permutation(len(held), seed, again))
    else:
        yield from records


def _shuffled_stream(segments: Sequence[Segment], seed: int) -> Iterator[Pick]:
    """The order of `load_dataset(..., streaming=True).shuffle(seed)`.

    The shuffled files are dealt into lanes, which fill a buffer in turn, a batch each. A full
    buffer is shuffled, and all but half its size is given out.
    """

    def batches(lane: Sequence[int]) -> Iterator[list[Pick]]:
        records = orders.in_order([segments[at] for at in lane])
        return iter(lambda: list(itertools.islice(records, _BUFFER // _LANES)), [])

    files = np.random.default_rng(seed).permutation(len(segments))
    lanes = [batches(lane.tolist()) for lane in np.array_split(files, _LANES)]
    chance, buffer = np.random.default_rng(seed), list[Pick]()
    for turn in itertools.zip_longest(*lanes):
        for batch in filter(None, turn):
            buffer += batch
            if len(buffer) >= _BUFFER:
                buffer = [buffer[at] for at in chance.permutation(len(buffer))]
                yield from buffer[: -_BUFFER // 2]
                del buffer[: -_BUFFER // 2]
    yield from (buffer[at] for at in chance.permutation(len(buffer)))


def _captions(segments: Sequence[Segment], seed: int) -> Iterator[Pick]:
    """The order of audiocaps. Captions are stripped, and empty ones take no part in the shuffle."""
    kept: list[Record] = []
    empty: list[Record] = []
    for record in parsed(orders.in_order(segments)):
        caption = record.value.get("caption") if isinstance(record.value, dict) else None
        if isinstance(caption, str):
            record.value["caption"] = caption = caption.strip()
        (empty if caption == "" else kept).append(record)
    random.Random(seed).shuffle(kept)
    yield from as_picks(kept + empty)


def _is_local(source: Source) -> bool:
    """auto-round strips the text of local files, and not that of its built-in data sets."""
    return isinstance(source.path, Files) or source.label.startswith("data://")


def _text_first(columns: Columns, survey: Survey) -> Found | None:
    """A 'text' column wins over any other, even when it is blank."""
    key = columns.first(["text"])
    if isinstance(columns.record.get(key), str):
        return "text", columns.take(key)
    return texts.read_column(columns, key, survey)


class _Render(Render):
    forms = (_text_first, *Render.forms)
    usual_system_prompt = "You are a helpful assistant."

    def text(self, origin: Origin, text: str) -> Document:
        return super().text(origin, text.rstrip() if _is_local(self.context.source) else text)

    def templated(self, origin: Origin, chat: Chat, attached: tuple[Any, ...]) -> Document:
        """With the generation prompt, and without the system turn if the template refuses one."""
        if attached:
            raise InvalidRequest(
                f"{origin.where} holds media, and compat='auto-round' is for text."
            )
        template = self.context.template
        try:
            text = template.render(chat, prompt=True)
        except BadRecord:
            turns = [message for message in chat.messages if message["role"] not in OPENING_ROLES]
            text = template.render(Chat(turns, chat.tools), prompt=True)
        if not checked_text(text, origin).strip():
            raise BadRecord("the chat template prints nothing for this chat")
        return Document(origin, text, framed=True)


class _JoinTurns(_Render):
    """Makes a chat plain text, with nothing between its turns. auto-round uses no template here."""

    def __init__(self, context: Context) -> None:
        plain = replace(context.source, messages=None, as_chat=False, system_prompt=None)
        super().__init__(replace(context, source=plain))

    def apply(self, record: Record) -> Document | Dropped:
        with contextlib.suppress(TypeError, KeyError):  # Any other record is read as usual.
            text = "".join(turn["content"] for turn in record.value["messages"])
            record = replace(record, value=text)
        return super().apply(record)


class _Unframe(ArrayStage):
    def apply(self, samples: Samples) -> Samples:
        return fitting.unframed(samples)


class _Concat(packing.Pack):
    """Joins records with nothing between them, and puts the special tokens around each row."""

    def packer(self) -> packing.Packer:
        tokenizer, seq_len = self.context.tokenizer, self.context.recipe.seq_len
        return packing.Joiner(seq_len, tokenizer.prefix, tokenizer.suffix)
