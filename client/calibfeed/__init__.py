"""Prepares LLM calibration data once and feeds it to every rank of every job."""

import importlib
from typing import TYPE_CHECKING, Any

from calibfeed.adapters import OnnxReader
from calibfeed.errors import (
    CalibfeedError,
    InvalidRequest,
    LimitExceeded,
    NotEnoughData,
    NotFound,
    Unauthorized,
    Unavailable,
)
from calibfeed.recipe import Recipe, Source

if TYPE_CHECKING:
    from calibfeed.client import AsyncClient, Client
    from calibfeed.dataset import AsyncDataset, Dataset
    from calibfeed.generation.generating import generate
    from calibfeed.quality.comparison import compare
    from calibfeed.quality.evaluation import evaluate
    from calibfeed.shortcuts import loader
    from calibfeed.transport.tls import Tls

__all__ = [
    "AsyncClient",
    "AsyncDataset",
    "CalibfeedError",
    "Client",
    "Dataset",
    "InvalidRequest",
    "LimitExceeded",
    "NotEnoughData",
    "NotFound",
    "OnnxReader",
    "Recipe",
    "Source",
    "Tls",
    "Unauthorized",
    "Unavailable",
    "compare",
    "evaluate",
    "generate",
    "loader",
]

# These need gRPC. The server's build workers import this package too, and do not.
_ON_FIRST_USE = {
    "AsyncClient": "client",
    "AsyncDataset": "dataset",
    "Client": "client",
    "Dataset": "dataset",
    "Tls": "transport.tls",
    "compare": "quality.comparison",
    "evaluate": "quality.evaluation",
    "generate": "generation.generating",
    "loader": "shortcuts",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
