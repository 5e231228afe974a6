"""What a worker process can be asked to do."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibfeed_server.builds import table_sources
from calibfeed_server.builds.identity import ResolvedRecipe
from calibfeed_server.builds.pace import Pace
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.builds.tokenizers import loaded_tokenizer
from calibfeed_server.sources.access import Access
from calibfeed_server.store.record_hashes import read_hashes


@dataclass(frozen=True)
class Destination:
    """Where a build writes."""

    table: Path
    checkpoint: Path


@dataclass(frozen=True)
class Task:
    """Builds a table. Without an `output`, it only gives the tokenizer's fingerprint."""

    resolved: ResolvedRecipe
    scratch: Path
    output: Destination | None = None
    excluded: Sequence[Path] = ()  # The folders of the tables in `exclude`.

    @property
    def tokenizer_key(self) -> str:
        return self.resolved.tokenizer.key

    def run(self, access: Access, link: ServerLink) -> dict[str, Any]:
        # Imported here, because the server process imports this module too.
        from calibfeed_server.builds.executors.opening import open_executor
        from calibfeed_server.compat.table import RULES
        from calibfeed_server.pipeline.build import Input, build_table
        from calibfeed_server.sources.opening import open_records

        tokenizer = loaded_tokenizer(self.resolved.tokenizer, self.scratch / "tokenizer", access)
        if self.output is None:
            return {"fingerprint": tokenizer.fingerprint}
        recipe, settings = self.resolved.recipe, access.settings
        pace = Pace(recipe, settings, link)
        pace(0, 0, 0)

        def vocabulary() -> dict[str, int]:
            """A local function cannot be pickled, so no chunk can take the tokenizer along."""
            return dict(tokenizer.reference.get_vocab())

        with contextlib.ExitStack() as stack:
            inputs = []
            for number, source in enumerate(self.resolved.all_sources):
                scratch = self.scratch / f"source-{number}"
                scratch.mkdir()
                media = bool(tokenizer.processor or tokenizer.no_processor)
                source = table_sources.for_build(source, recipe, tokenizer, access)
                rules = RULES[recipe.compat](source)
                stream = stack.enter_context(
                    open_records(
                        source,
                        access,
                        scratch,
                        recipe,
                        rules,
                        media=media,
                        vocabulary=vocabulary,
                    )
                )
                inputs.append(Input(source.source, stream, rules))
            excluded = list(map(read_hashes, self.excluded))
            executor = stack.enter_context(
                open_executor(
                    self.resolved, self.output.checkpoint, self.scratch, settings, link, pace
                )
            )
            built = build_table(
                recipe,
                inputs,
                tokenizer,
                self.output.table,
                settings,
                pace,
                excluded,
                executor,
                executor.has_spare_core,
            )
        return {"fingerprint": tokenizer.fingerprint, "built": dataclasses.asdict(built)}
