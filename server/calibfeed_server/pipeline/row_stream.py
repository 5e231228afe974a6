"""One source's mapped chunks become rows, as many at a time as the fold asks for."""

import sys
from collections.abc import Callable, Iterator, Sequence

from calibfeed_server.pipeline.samples import Fitted, Samples
from calibfeed_server.pipeline.stages.base import FoldStage
from calibfeed_server.pipeline.stages.packing import Packer


class RowStream:
    """Takes no record beyond the one that completes the last row asked for.

    So a fault beyond the table is no error, and `dedupe` knows only what the table has met.
    """

    def __init__(
        self,
        chunks: Iterator[Samples],
        stages: Sequence[FoldStage],
        packer: Packer,
        judge: Callable[[Fitted], Fitted],
    ) -> None:
        self._chunks, self._stages, self._packer, self._judge = chunks, stages, packer, judge
        self._rest: Samples | None = None  # What the packer has not yet taken of the last chunk.

    def take(self, rows: int | None) -> Iterator[Fitted]:
        """The next so many usable rows, or all, with what is dropped or rejected between them."""
        packer, wanted = self._packer, sys.maxsize if rows is None else rows
        while wanted and (packer.has_rows or not packer.ended):
            if not (packer.has_rows or self._rest):
                if (chunk := next(self._chunks, None)) is None:
                    packer.end()
                    continue
                self._rest = chunk
            assert self._rest is not None
            versions = [self._rest]
            for stage in self._stages:
                versions.append(stage.apply(versions[-1]))
            fitted, taken = packer.take(versions[-1], wanted)
            for stage, samples in zip(self._stages, versions[1:], strict=True):
                stage.remember(samples.take(slice(taken)))
            self._rest = self._rest.take(slice(taken, None))
            fitted = self._judge(fitted)
            wanted -= fitted.reasons.count(None)
            yield fitted
