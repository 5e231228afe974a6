"""Batches as NumPy arrays, for callers without torch."""

from collections.abc import Iterator

from calibfeed.loading.base_loader import BaseLoader
from calibfeed.loading.feed import Feed
from calibfeed.loading.options import LoaderOptions
from calibfeed.loading.placement import Batch, as_arrays


class NumpyLoader(BaseLoader):
    """Yields dicts of writable arrays. Each `iter()` is a new pass."""

    def __init__(self, feed: Feed, options: LoaderOptions) -> None:
        super().__init__(feed, options)
        self._place = as_arrays(options.device, options.dtype)

    def __iter__(self) -> Iterator[Batch]:
        return self._read(*self._begin(), self._place)
