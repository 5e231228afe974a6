"""Has a worker read a table's sources again, and write the prompts of its rows to a file."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed_server.builds.build import BuildTools, Missing
from calibfeed_server.builds.identity import ResolvedRecipe
from calibfeed_server.builds.inputs import Inputs
from calibfeed_server.builds.server_link import ServerLink
from calibfeed_server.builds.tokenizers import loaded_tokenizer
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.store import origins
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.table import TABLE_FILE, Table


async def write_prompts(
    tools: BuildTools, resolved: ResolvedRecipe, table: Opened, output: Path, caller: str
) -> Missing | None:
    """Writes `output`, which lies in a scratch folder, or says which files the server lacks."""
    id = table.manifest["id"]
    sealed = origins.kind_of(table.manifest) == "sealed"
    if sealed or resolved.dataset_id(table.manifest["identity"]["tokenizer"]) != id:
        raise InvalidRequest(
            f"The recipe no longer gives the table {id}: a source may have changed, or calibfeed "
            "was upgraded. Prepare the recipe again, and take the prompts from that table."
        )
    cache, inputs = tools.cache, Inputs(resolved.recipe, tools.cache.uploads)
    if missing := await cache.in_thread(inputs.hold, output.parent, resolved.downloads):
        return Missing(missing)
    await asyncio.to_thread(inputs.check_before)
    try:
        task = _PromptsTask(resolved, table.folder / TABLE_FILE, output)
        await tools.run(task, caller, reads_s3=any(resolved.on_s3))
    finally:
        await asyncio.to_thread(inputs.check_after)
    await asyncio.to_thread(cache.uploads.used, inputs.digests)
    return None


@dataclass(frozen=True)
class _PromptsTask:
    """Writes a line to `output` for each row of the table in the file `table`."""

    resolved: ResolvedRecipe
    table: Path
    output: Path

    @property
    def tokenizer_key(self) -> str:
        return self.resolved.tokenizer.key

    def run(self, access: Access, link: ServerLink) -> dict[str, Any]:
        # Imported here, because the server process imports this module too.
        from calibfeed_server.compat.table import RULES
        from calibfeed_server.pipeline.plan import Input
        from calibfeed_server.pipeline.prompts import find_prompts, require_prompts
        from calibfeed_server.sources.opening import open_records

        recipe, table = self.resolved.recipe, Table(self.table)
        require_prompts(recipe, table)
        tokenizer = loaded_tokenizer(
            self.resolved.tokenizer, self.output.parent / "tokenizer", access
        )
        media = bool(tokenizer.processor or tokenizer.no_processor)
        with contextlib.ExitStack() as stack:
            inputs = []
            for source in self.resolved.all_sources:
                scratch, rules = Path(tempfile.mkdtemp(dir=self.output.parent)), RULES[None](source)
                opening = open_records(source, access, scratch, recipe, rules, media=media)
                inputs.append(Input(source.source, stack.enter_context(opening), rules))
            lines = find_prompts(recipe, inputs, tokenizer, table, access.settings)
            _write_in_order(lines, self.output, access.settings)
        return {}


def _write_in_order(lines: Iterable[tuple[int, bytes]], output: Path, settings: Settings) -> None:
    """Writes numbered lines in the order of their numbers. They wait on disk, not in memory."""
    offsets = {}
    with tempfile.TemporaryFile(dir=output.parent) as waiting, output.open("wb") as file:
        for number, line in lines:
            offsets[number] = waiting.tell()
            size = offsets[number] + waiting.write(line)
            settings.enforce("max_table_bytes", size, f"The prompts, at {size:,} bytes so far,")
        for number in range(len(offsets)):
            waiting.seek(offsets[number])
            file.write(waiting.readline())
