"""An image or a clip as a file of one record, which names that file."""

import posixpath
from collections.abc import Iterator

from calibfeed.contract.media_files import media_kind
from calibfeed_server.sources.formats.base import Reader
from calibfeed_server.sources.records import BareMedia, Parsed, Pick, Positions, Record, Run


class MediaReader(Reader):
    def sequence(self, start: int, stop: int | None) -> Iterator[Pick]:
        if start == 0 and stop != 0:
            yield self._run(), 0

    def named(self, start: int, stop: int | None) -> Iterator[Pick]:
        """The record is made without reading the file, so there is nothing to leave to others."""
        return self.sequence(start, stop)

    def count(self, enough: int | None = None) -> int:
        return 1

    def estimate(self) -> float:
        return 1

    def pick(self, indexes: Positions) -> list[Run]:
        return [self._run()]

    def _run(self) -> Run:
        name = self.shard.name
        value = BareMedia({str(media_kind(name)): f"./{posixpath.basename(name)}"})
        return Parsed([Record(self.number, 0, name, value, size=len(name))])
