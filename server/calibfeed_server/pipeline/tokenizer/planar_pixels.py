"""Has transformers' NumPy image code work on whole channels, which gives the same values sooner.

Pillow keeps a pixel's three channels side by side, so NumPy rescales, normalises and stacks them in
loops of three. These steps treat each value by itself, so its place in memory changes no bit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def by_channel(image_processor: Any) -> Iterator[None]:
    """Applies to the calls within, unless the processor has steps or code of its own."""
    kind = type(image_processor)
    if not kind.__module__.startswith("transformers.") or any(
        getattr(getattr(kind, step, None), "__qualname__", None) != f"PilBackend.{step}"
        for step in ("rescale", "normalize")
    ):
        yield
        return

    def rescale(image: Any, *arguments: Any, **options: Any) -> Any:
        planar = np.ascontiguousarray(image) if isinstance(image, np.ndarray) else image
        return kind.rescale(image_processor, planar, *arguments, **options)

    # Only for the time of a call, since the object's attributes are part of the fingerprint.
    image_processor.rescale = rescale
    try:
        yield
    finally:
        del image_processor.rescale
