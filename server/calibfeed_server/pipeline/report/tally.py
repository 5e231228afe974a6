"""The one place that counts. It sees each record's fate in order, and none beyond the table."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from calibfeed.contract.errors import InvalidRequest, NotEnoughData
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Recipe, Source
from calibfeed_server.pipeline.items import Dropped, Origin
from calibfeed_server.pipeline.report.filter_values import FilterValues, no_match
from calibfeed_server.pipeline.report.histograms import histogram
from calibfeed_server.pipeline.samples import Fitted, Flags, Samples
from calibfeed_server.store.row_blocks import Counts, Lists, Values

# When a reason was first met, as a number of rows; the reason; and how many records it counts.
_Drops = tuple[float, str, int]

_MOST_COLUMNS = 200
_REMEDIES = {
    "filtered": "Check the filters, or loosen them.",
    "too_short": "Pass fit='pack' to join short records, or lower seq_len or min_len.",
    "too_long": "Raise seq_len, or pass fit='pack' to split long records.",
    "media_cut": "Raise seq_len, or pass processor_kwargs that give images fewer tokens.",
    "clip_too_long": "Split the clips that are longer than the processor's window.",
    "excluded": "Add data, or leave a table out of exclude=.",
    "no_assistant_tokens": "Raise seq_len, so that rows reach the assistant's turn.",
}


class Tally:
    """One source's counts. A record is kept if any of its tokens is in the table."""

    def __init__(self, source: Source, recipe: Recipe, skip: int, count: int | None) -> None:
        self.source = source
        self.skip = skip
        self.count = count
        self.rows = self.kept = self.tokens = self.tokens_cut = 0
        self.dropped: Counter[str] = Counter()
        self.lengths: Counter[int] = Counter()
        self.longest_segment = 0  # Positions start again at each segment of a row.
        self.has_media = False
        # These count kept records, by what the fields of `Origin` say of them.
        self.omitted: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()
        self.fuller_texts: Counter[str] = Counter()
        self.unanswered = 0
        self.engines: set[str] = set()
        self._recipe = recipe
        self._forms: Counter[str] = Counter()
        self._columns_left_out: dict[str, None] = {}
        self._filters = list(map(FilterValues, source.filters or ()))
        self._longest = 0
        self._first_problem: str | None = None
        # A packed record runs on from one row into the next, and is counted once.
        self._last_reason: str | None = None  # Under which the last record is counted, unless kept.

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def add(self, rows: Fitted) -> Samples:
        """Counts rows and dropped records, and returns the samples that are kept from now on."""
        usable, pieces = rows.usable, rows.pieces
        in_table = np.repeat(usable, rows.piece_counts)
        records = np.cumsum(~rows.continued)  # 0 is the last record of the rows before.
        fresh = np.flatnonzero(in_table)
        fresh = fresh[np.diff(records[fresh], prepend=-1 if self._last_reason else 0) > 0]
        if len(fresh) and not records[fresh[0]] and self._last_reason:
            self.dropped -= Counter([self._last_reason])
            self._last_reason = None
        drops = self._count_dropped(rows)
        if len(records) and records[-1]:
            self._last_reason = None
        if not usable.all():
            left_out = np.flatnonzero(~rows.continued & ~np.isin(records, records[fresh]))
            own_rows = np.repeat(np.arange(len(rows)), rows.piece_counts)[left_out].tolist()
            reasons = [str(rows.reasons[row]) for row in own_rows]
            drops += _by_reason(reasons, np.array(own_rows) + 0.5)
            self._see_lengths(pieces.facts["length"][left_out])
            if len(left_out) and records[left_out[-1]] == records[-1]:
                self._last_reason = reasons[-1]
        # In the order in which they were met, which is that of the report where counts are equal.
        for _, reason, count in sorted(drops, key=lambda drop: drop[0]):
            self.dropped[reason] += count
        kept = pieces.take(fresh)
        if usable.any():
            self._count_rows(rows.ids.lengths[usable], rows.segments, usable)
            self._count_kept(kept)
            self.tokens_cut -= int(rows.used[in_table].sum())
        return kept

    def _count_dropped(self, rows: Fitted) -> list[_Drops]:
        if not len(rows.dropped):
            return []
        each: list[Dropped] = rows.dropped.about.tolist()
        for dropped in dict.fromkeys(each):
            raise_if_fatal(dropped, self._recipe)
            self._first_problem = self._first_problem or dropped.problem
            for values, seen in zip(self._filters, dropped.seen, strict=False):
                values.add(seen)
        self._see_lengths(rows.dropped.facts["encoded"])
        return _by_reason([dropped.reason for dropped in each], rows.rows_before)

    def _count_rows(self, lengths: Counts, segments: Lists, usable: Flags) -> None:
        self.rows += len(lengths)
        self.tokens += int(lengths.sum())
        self.lengths.update(lengths.tolist())
        own = segments.values[np.repeat(usable, segments.lengths)]
        self.longest_segment = max(self.longest_segment, int(own.max()))

    def _count_kept(self, kept: Samples) -> None:
        self.kept += len(kept)
        self.tokens_cut += int(kept.facts["length"].sum())
        self._see_lengths(kept.facts["length"])
        for traits, count in Counter(kept.about.tolist()).items():
            self._count_origin(traits.origin, count)

    def _count_origin(self, origin: Origin, count: int) -> None:
        self.engines.add(origin.engine)
        self._forms[origin.form] += count
        self.unanswered += origin.unanswered * count
        self.has_media |= bool(origin.kinds)
        if len(self._columns_left_out) < _MOST_COLUMNS:
            self._columns_left_out |= dict.fromkeys(origin.columns_left_out[:_MOST_COLUMNS])
        _count_names(self.omitted, origin.omitted, count)
        _count_names(self.unread, origin.unread, count)
        _count_names(self.fuller_texts, [origin.fuller_text] if origin.fuller_text else [], count)

    def _see_lengths(self, lengths: Counts) -> None:
        self._longest = int(lengths.max(initial=self._longest))

    def no_match(self) -> str | None:
        """If the filters left out every record that could be read, what they saw."""
        filtered = self.dropped["filtered"]
        if filtered and filtered + self.dropped["bad_row"] == self.read:
            return no_match(self.source.label, self._filters, self.dropped["bad_row"])
        return None

    def shortage(self) -> NotEnoughData:
        recipe, source = self._recipe, self.source
        asked = "" if self.count is None else f" of the {self.count:,} asked for"
        drops = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.most_common())
        sentences = [
            f"{source.label} gives {counted(self.rows, 'row')}{asked}: "
            f"{counted(self.read, 'record was', 'records were')} read, "
            f"{f'with these dropped: {drops}' if drops else 'and none was dropped'}.",
            self.no_match()
            or f"The longest has {counted(self._longest, 'token')}, and seq_len is "
            f"{recipe.seq_len:,}.",
            *(remedy for reason, remedy in self._remedies().items() if self.dropped[reason]),
        ]
        if self._first_problem:
            sentences.append(f"The first bad row is {self._first_problem}")
        if self.rows:
            sentences.append("Lower num_samples, add data, or pass allow_fewer=True.")
        if "[" in (source.split or ""):
            sentences.append(
                "If each rank passes its own slice, pass the whole split on every rank instead, "
                "or set num_samples to the slice's size and load it with dp_size=1."
            )
        return NotEnoughData(" ".join(sentences))

    def _remedies(self) -> dict[str, str]:
        """What to do about each reason. None names an option that this recipe would refuse."""
        if self.source.join is not None:
            held_out = "The joined text is one record. For other rows of it, pass skip=."
            return _REMEDIES | {"too_short": "Lower seq_len.", "excluded": held_out}
        if self._recipe.compat == "gptq":
            return _REMEDIES | {"too_short": "Lower seq_len, or pass Source(..., join='\\n\\n')."}
        if self.source.has_partners or self.has_media:
            return _REMEDIES | {"too_short": "Lower seq_len or min_len."}
        return _REMEDIES

    def details(self) -> dict[str, Any]:
        return {
            "form": "+".join(form for form, _ in self._forms.most_common()) or None,
            "columns_left_out": list(self._columns_left_out),
            "left_out_by_template": dict(self.omitted),
            "first_bad_row": self._first_problem,
        }


def raise_if_fatal(dropped: Dropped, recipe: Recipe) -> None:
    """Raises if a build cannot go on without this record."""
    if dropped.error is not None:
        raise dropped.error
    if dropped.problem is not None and recipe.on_bad_row == "error":
        raise InvalidRequest(f"{dropped.problem} Pass on_bad_row='skip' to leave such rows out.")


def _by_reason(reasons: list[str], times: Values) -> list[_Drops]:
    return [(times[reasons.index(one)], one, count) for one, count in Counter(reasons).items()]


def _count_names(counts: Counter[str], names: Iterable[str], count: int) -> None:
    """Counts names that come from the data, of which only so many are remembered."""
    for name in names:
        if name in counts or len(counts) < _MOST_COLUMNS:
            counts[name] += count


def totals(tallies: list[Tally], seq_len: int) -> dict[str, Any]:
    dropped = sum((tally.dropped for tally in tallies), Counter[str]())
    lengths = sum((tally.lengths for tally in tallies), Counter[int]())
    return {
        "rows": sum(tally.rows for tally in tallies),
        "rows_read": sum(tally.read for tally in tallies),
        "rows_kept": sum(tally.kept for tally in tallies),
        "dropped": dict(dropped.most_common()),
        "tokens": sum(tally.tokens for tally in tallies),
        "tokens_cut": sum(tally.tokens_cut for tally in tallies),
        "longest_segment": max(tally.longest_segment for tally in tallies),
        "histogram": histogram(lengths, [seq_len], lengths),
    }
