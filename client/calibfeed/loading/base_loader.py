"""What the torch, NumPy and asynchronous loaders share: a position, and passes from it."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from calibfeed.contract.live import check_plan, reads_live
from calibfeed.contract.plan import Position
from calibfeed.contract.wire.blocks import Block
from calibfeed.loading import agreement
from calibfeed.loading.collation import Collator
from calibfeed.loading.feed import Feed
from calibfeed.loading.launch import warn_of_other_tables
from calibfeed.loading.options import LoaderOptions
from calibfeed.loading.placement import Batch, as_arrays, as_tensors
from calibfeed.loading.spares import Spares
from calibfeed.loading.state import decode_state, encode_state
from calibfeed.loading.streaming import stream_blocks
from calibfeed.loading.transfer import Transfer


@dataclass
class Tally:
    """How far one pass has come, in batches handed to the caller."""

    start: Position
    handed: int = 0


class BaseLoader:
    """A rank's position in its share, as plain values. Calls and threads belong to iterators."""

    def __init__(self, feed: Feed, options: LoaderOptions, tensors: bool = False) -> None:
        if feed.live and not reads_live(options):
            feed = feed.after_seal(feed.id) or feed
        check_plan(options, feed.manifest, feed.connection.embedded)
        if not options.unsplit:
            warn_of_other_tables(feed.id)
        self._feed = feed
        self._options = options
        self._collator = Collator(options, feed.manifest["model"])
        self._place = (as_tensors if tensors else as_arrays)(options.device, options.dtype)
        self._job_token = ""
        self._may_warn = self._collator.may_warn
        self._move_to(Position())

    def __len__(self) -> int:
        """The batches that the next pass yields."""
        options = self._options
        if options.dynamic:
            raise TypeError("A dynamic loader has no len(): it depends on the other groups' pace.")
        if self._feed.live:
            raise TypeError("A live table's loader has no len(): more rows may yet be put.")
        rows = options.share_rows(self._feed.num_rows - self._start.row_offset)
        return max(0, options.batches(rows) - self._start.step)

    def __bool__(self) -> bool:
        """A loader is always true. Otherwise `if loader:` would ask for its length."""
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffled order, and a dynamic job's claims. Another epoch starts afresh."""
        start = Position(epoch=epoch)
        if start.epoch != self._start.epoch:
            self._move_to(start)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the newest iterator handed out, as JSON values."""
        start = self._tally.start
        position = replace(start, step=start.step + self._tally.handed)
        return encode_state(self._feed, self._options, position, self._job_token)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start each pass from a saved position, until one finishes or the epoch changes."""
        start, self._job_token = decode_state(state, self._feed, self._options)
        self._move_to(start)

    def verify(self) -> None:
        """A collective call. Raises on every rank if they disagree on the data set or the plan."""
        agreement.verify(agreement.view(self._feed, self._options, self._start))

    @property
    def _resumes(self) -> bool:
        return bool(self._start.step or self._start.row_offset)

    def _move_to(self, start: Position) -> None:
        self._start = start
        self._tally = Tally(start)

    def _begin(self) -> tuple[Transfer, Tally]:
        self._tally = Tally(self._start)
        transfer = Transfer(
            self._feed,
            self._options,
            self._start,
            extra_tensors=self._collator.extra_tensors,
            summarize=self._may_warn,
            job_token=self._job_token,
            on_job_token=self._keep_job_token,
        )
        return transfer, self._tally

    def _keep_job_token(self, token: str) -> None:
        self._job_token = token

    def _hand_out(
        self, block: Block, transfer: Transfer, tally: Tally, spares: Spares
    ) -> Iterator[Batch]:
        if transfer.model is not None:
            self._collator, transfer.model = Collator(self._options, transfer.model), None
        if self._may_warn and transfer.summary:
            summary, transfer.summary = transfer.summary, None
            if warning := self._collator.warning(summary):
                self._may_warn = False
                warnings.warn(warning, stacklevel=3)
        for arrays in self._collator.batches(block, spares):
            batch = self._place(arrays)
            tally.handed += 1
            yield batch

    def _finish(self, tally: Tally) -> None:
        # An old iterator that ends late must not undo a state or an epoch that was set since.
        if tally.start is self._start:
            self._start = Position(epoch=tally.start.epoch)

    def _read(self, transfer: Transfer, tally: Tally) -> Generator[Batch, None, None]:
        spares = Spares()
        with closing(stream_blocks(transfer, self._options)) as blocks:
            for block in blocks:
                yield from self._hand_out(block, transfer, tally, spares)
        self._finish(tally)
