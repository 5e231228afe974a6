"""The tokenizers that a worker process has loaded."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.builds.identity import ResolvedTokenizer
from calibfeed_server.sources.access import Access

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer

# A large vocabulary takes a few hundred megabytes once it is loaded.
_loaded: LRUCache[str, "Tokenizer"] = LRUCache(maxsize=3)


def loaded_tokenizer(resolved: ResolvedTokenizer, folder: Path, access: Access) -> "Tokenizer":
    """The tokenizer, which is loaded if this process lacks it. `folder` is made for its files."""
    from calibfeed_server.pipeline.tokenizer.loading import load_tokenizer

    if resolved.key not in _loaded:
        if len(_loaded) == _loaded.maxsize:
            _loaded.popitem()  # Before the next one is loaded, to keep the peak low.
        if resolved.remote:
            resolved.remote.download(access)
        _link_files(resolved, folder)
        _loaded[resolved.key] = load_tokenizer(
            resolved.label if resolved.commit else str(folder),
            revision=resolved.commit,
            trust_remote_code=resolved.trust_remote_code,
            settings=access.settings,
        )
    return _loaded[resolved.key]


def _link_files(resolved: ResolvedTokenizer, folder: Path) -> None:
    """Give the stored files their names back."""
    shutil.rmtree(folder, ignore_errors=True)  # A worker without torch may have been here.
    for name, place, _ in resolved.files:
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(place)
        except (FileExistsError, NotADirectoryError):
            raise InvalidRequest(
                f"{resolved.label} has {name} as a file and as a folder."
            ) from None
