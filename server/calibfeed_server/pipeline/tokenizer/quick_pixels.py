"""Spares transformers' NumPy image code some work that changes no value."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def quick_steps(image_processor: Any) -> Iterator[None]:
    """Takes both short cuts below inside the block, unless the processor has code of its own."""
    kind = type(image_processor)
    if not kind.__module__.startswith("transformers.") or any(
        getattr(getattr(kind, step, None), "__qualname__", None) != f"PilBackend.{step}"
        for step in ("rescale", "normalize")
    ):
        yield
        return
    with _by_channel(image_processor), _without_idle_resizing(sys.modules[kind.rescale.__module__]):
        yield


@contextlib.contextmanager
def _by_channel(image_processor: Any) -> Iterator[None]:
    """Has an image laid out as whole channels before it is rescaled.

    Pillow keeps a pixel's three channels side by side, so NumPy would rescale, normalise and stack
    them in loops of three. These steps treat each value by itself, wherever it lies in memory.
    """

    def rescale(image: Any, *arguments: Any, **options: Any) -> Any:
        planar = np.ascontiguousarray(image) if isinstance(image, np.ndarray) else image
        return type(image_processor).rescale(image_processor, planar, *arguments, **options)

    # Only for the time of a call, since the object's attributes are part of the fingerprint.
    image_processor.rescale = rescale
    try:
        yield
    finally:
        del image_processor.rescale


@contextlib.contextmanager
def _without_idle_resizing(backends: Any) -> Iterator[None]:
    """Has an image that is of the wanted size copied once.

    Pillow would only copy it too, but the way there and back takes several copies.
    """
    from PIL.Image import Resampling

    if (original := getattr(backends, "np_resize", None)) is None:
        yield
        return

    def resize(image: Any, size: tuple[int, int], **options: Any) -> Any:
        is_bytes = isinstance(image, np.ndarray) and image.dtype == np.uint8
        is_usual = options.get("resample") in list(Resampling) and not options.get("reducing_gap")
        formats = {options.get("data_format"), options.get("input_data_format")}
        if is_bytes and is_usual and formats == {"channels_first"} and image.shape == (3, *size):
            return image.copy("K")
        return original(image, size, **options)

    backends.np_resize = resize
    try:
        yield
    finally:
        backends.np_resize = original
