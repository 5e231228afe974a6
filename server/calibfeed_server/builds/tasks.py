"""What a worker process can be asked to do."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.builds import table_sources
from calibfeed_server.builds.identity import ResolvedRecipe, ResolvedTokenizer
from calibfeed_server.sources.access import Access
from calibfeed_server.store.record_hashes import read_hashes

if TYPE_CHECKING:
    from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer

# A large vocabulary takes a few hundred megabytes once it is loaded.
_loaded: LRUCache[str, "Tokenizer"] = LRUCache(maxsize=3)


@dataclass(frozen=True)
class Task:
    """Without an `output` folder, the task only loads the tokenizer and gives its fingerprint."""

    resolved: ResolvedRecipe
    scratch: Path
    output: Path | None = None
    excluded: Sequence[Path] = ()  # The folders of the tables in `exclude`.

    def run(self, access: Access, progress: Callable[[int, int], None]) -> dict[str, Any]:
        # Imported here, because the server process imports this module too.
        from calibfeed_server.compat.table import RULES
        from calibfeed_server.pipeline.build import Input, build_table
        from calibfeed_server.sources.opening import open_records

        tokenizer = _tokenizer(self.resolved.tokenizer, self.scratch / "tokenizer", access)
        if self.output is None:
            return {"fingerprint": tokenizer.fingerprint}
        recipe = self.resolved.recipe
        with contextlib.ExitStack() as stack:
            inputs = []
            for number, source in enumerate(self.resolved.all_sources):
                scratch = self.scratch / f"source-{number}"
                scratch.mkdir()
                media = bool(tokenizer.processor or tokenizer.no_processor)
                source = table_sources.for_build(source, recipe, tokenizer, access)
                rules = RULES[recipe.compat](source)
                stream = stack.enter_context(
                    open_records(source, access, scratch, recipe, rules, media=media)
                )
                inputs.append(Input(source.source, stream, rules))
            excluded = list(map(read_hashes, self.excluded))
            built = build_table(
                recipe, inputs, tokenizer, self.output, access.settings, progress, excluded
            )
        return {"fingerprint": tokenizer.fingerprint, "built": dataclasses.asdict(built)}


def _tokenizer(resolved: ResolvedTokenizer, folder: Path, access: Access) -> "Tokenizer":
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
