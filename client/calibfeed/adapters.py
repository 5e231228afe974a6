"""For quantizers that cannot take a loader as it is."""

from collections.abc import Iterable
from typing import Any


class OnnxReader:
    """Makes `Dataset.numpy()` the `calibration_data_reader` of ONNX Runtime's `quantize_static`."""

    def __init__(self, batches: Iterable[dict[str, Any]]) -> None:
        self._batches = batches
        self.rewind()

    def get_next(self) -> dict[str, Any] | None:
        """The next batch, or None after the last."""
        return next(self._pass, None)

    def rewind(self) -> None:
        """Starts a new pass."""
        self._pass = iter(self._batches)
