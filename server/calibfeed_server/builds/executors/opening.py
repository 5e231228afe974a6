"""Puts together the executor of one build, from the server's settings."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from calibfeed_server.builds.executors.checkpoint import Checkpoint
from calibfeed_server.builds.executors.forks import Forks
from calibfeed_server.builds.executors.parallel import ParallelExecutor
from calibfeed_server.builds.executors.ray_cluster import RayCluster
from calibfeed_server.builds.identity import ResolvedRecipe, callers_files
from calibfeed_server.builds.pace import Pace
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.runtime.libraries import library_version, source_digest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.kinds.data_root import ServerFiles
from calibfeed_server.store.digests import json_digest, signature

# The settings that can change what becomes of a record.
_DECIDING = ("engine", "max_record_bytes", "max_nesting", "max_image_pixels", "max_audio_seconds")


@contextlib.contextmanager
def open_executor(
    resolved: ResolvedRecipe,
    checkpoint: Path,
    scratch: Path,
    settings: Settings,
    link: ServerLink,
    pace: Pace,
) -> Iterator[ParallelExecutor]:
    """`checkpoint` is the folder in which the build finds and keeps its work."""
    forks = functools.partial(Forks, link=link, on_s3=resolved.on_s3, scratch=scratch)
    ray = functools.partial(RayCluster, link=link, tokenizer=resolved.tokenizer)
    key = functools.cache(lambda: _checkpoint_key(resolved, settings))
    with contextlib.closing(Checkpoint(checkpoint, key, settings)) as kept:
        executor = ParallelExecutor(
            settings,
            kept,
            pace,
            forks if settings.build_cores > 1 else None,
            ray if settings.ray_address else None,
        )
        with contextlib.closing(executor):
            yield executor


def _checkpoint_key(resolved: ResolvedRecipe, settings: Settings) -> str:
    """A digest of all that mapped chunks depend on, beyond the table's id."""
    in_data_root = [one.data for one in resolved.all_sources if isinstance(one.data, ServerFiles)]
    return json_digest(
        [
            source_digest(),
            [library_version(name) for name in ("numpy", "pyarrow", "fastokens")],
            [getattr(settings, name) for name in _DECIDING],
            resolved.tokenizer.key,
            resolved.describe(""),  # Messages about bad rows name the caller's files.
            # A file that is read in place may have been other for a while.
            [file.local_signature for file in callers_files(resolved.recipe)],
            [signature(file.path) for data in in_data_root for file in data.files.values()],
        ]
    )
