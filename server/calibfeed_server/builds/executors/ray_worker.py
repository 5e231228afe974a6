"""What runs in a Ray worker: it makes the build's mapper once, and maps chunks or reads files."""

import dataclasses
import functools
import json
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibfeed.contract import errors
from calibfeed_server.builds.environment import QUIET_LIBRARIES, thread_limits
from calibfeed_server.builds.executors.ray_messages import ANSWERED, FAILED, PortionKey
from calibfeed_server.builds.identity import ResolvedTokenizer
from calibfeed_server.builds.tokenizers import loaded_tokenizer
from calibfeed_server.runtime import failures, hidden_torch
from calibfeed_server.runtime.libraries import source_digest
from calibfeed_server.sources.access import Access
from calibfeed_server.store.local.cache import Cache

if TYPE_CHECKING:
    from calibfeed_server.pipeline.mapping import Mapper
    from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer

# Each lasts as long as the process, which Ray uses for one build only.
_folders: list[tempfile.TemporaryDirectory[str]] = []


@dataclass(frozen=True)
class Setup:
    """All that a Ray worker gets of the server. It holds no credentials."""

    source_digest: str
    with_torch: bool
    tokenizer: ResolvedTokenizer
    tokenizer_files: dict[str, bytes]  # By digest. A tokenizer on the Hub has none.
    fingerprint: str
    plan: bytes  # Pickled, so that it is opened only by the same code.


def attempt(job: str, setup: Any, *arguments: Any) -> tuple[Any, ...]:
    """The outcome of a job, and what comes with it. `setup` is Ray's reference to a `Setup`."""
    jobs: dict[str, Callable[..., Sequence[bytes]]] = {"map": _map, "read": _read}
    try:
        return ANSWERED, *jobs[job](_mapper(setup), *arguments)
    except Exception as error:
        failure = failures.typed(error)
        message = f"On a Ray worker, with its own credentials and log: {failure}"
        return FAILED, json.dumps([errors.kind_of(failure).__name__, message]).encode()


def _map(mapper: "Mapper", request: bytes, portions: Sequence[bytes]) -> list[bytes]:
    from calibfeed_server.builds.executors.work import answer

    return [answer(mapper, request, [pickle.loads(each) if each else None for each in portions])]


def _read(mapper: "Mapper", key: PortionKey) -> list[bytes]:
    """The outline and the records of a portion."""
    from calibfeed_server.sources.portions import PortionName

    portion = mapper.portion(key[0], PortionName(*key[1:]))
    if isinstance(error := portion[0].error, (errors.Unauthorized, errors.Unavailable)):
        raise error  # It is not in the data, so the message must say whose access has failed.
    return [pickle.dumps(part, pickle.HIGHEST_PROTOCOL) for part in portion]


@functools.lru_cache(maxsize=1)
def _mapper(reference: Any) -> "Mapper":
    import ray

    setup: Setup = pickle.loads(ray.get(reference))
    if setup.source_digest != source_digest():
        raise errors.InvalidRequest(
            "Its calibfeed has the server's version number, but other code. Install the same "
            "build of calibfeed on every node."
        )
    # The task has one core. The libraries read these when they are first used.
    os.environ.update(QUIET_LIBRARIES | dict(os.environ) | thread_limits(1))
    if not setup.with_torch and hidden_torch.can_import():
        hidden_torch.hide()
    from calibfeed_server.pipeline.mapping import Mapper

    _folders.append(tempfile.TemporaryDirectory(prefix="calibfeed-"))
    folder, plan = Path(_folders[-1].name), pickle.loads(setup.plan)
    cache = Cache(dataclasses.replace(plan.settings, cache_dir=folder / "cache"))
    access = Access(cache.uploads.settings, cache.memo, cache.uploads)
    tokenizer = _tokenizer(setup, cache, access)
    if tokenizer.fingerprint != setup.fingerprint:
        raise errors.InvalidRequest(
            f"The tokenizer {setup.tokenizer.label} loads differently than on the server. Install "
            "the server's versions of all packages on every node."
        )
    (folder / "scratch").mkdir()
    return Mapper(plan, tokenizer, (access, folder / "scratch"))


def _tokenizer(setup: Setup, cache: Cache, access: Access) -> "Tokenizer":
    with cache.scratch.folder() as folder:
        for digest, data in setup.tokenizer_files.items():
            (folder / digest).write_bytes(data)
        files = tuple((name, folder / digest, digest) for name, _, digest in setup.tokenizer.files)
        here = dataclasses.replace(setup.tokenizer, files=files, remote=None)
        return loaded_tokenizer(here, folder / "named", access)
