"""Opens the live table of a name, or checks a writer's options against the one that is there."""

import asyncio
import time
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.live import FIXED_OPTIONS, refuse_option
from calibfeed.contract.options import option_names
from calibfeed.contract.recipe import Recipe
from calibfeed_server.builds.build import BuildTools, Missing, library_versions
from calibfeed_server.builds.exclusions import excluded_tables
from calibfeed_server.builds.identity import ResolvedRecipe
from calibfeed_server.builds.inputs import Inputs
from calibfeed_server.builds.live.tasks import OpenTask
from calibfeed_server.runtime import logs
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store.digests import file_digest
from calibfeed_server.store.live.history import Terms
from calibfeed_server.store.live.table import LiveTable
from calibfeed_server.store.live.tables import LiveTables
from calibfeed_server.store.naming import Naming
from calibfeed_server.store.scratch import closed_in_thread


class Opener:
    def __init__(self, settings: Settings, tools: BuildTools, live: LiveTables) -> None:
        self._tools, self._cache = tools, tools.cache
        self._live = live
        self._naming = Naming(settings, tools.cache)

    async def join(self, name: str) -> LiveTable:
        if table := await self._named(name):
            return table
        raise NotFound(f"No table is named {name!r}. To open a live one, pass tokenizer=.")

    async def open(self, name: str, resolved: ResolvedRecipe, caller: str) -> LiveTable | Missing:
        for option, value in FIXED_OPTIONS.items():
            if getattr(resolved.recipe, option) != value:
                raise refuse_option(option)
        fingerprint = await self._tools.fingerprint(resolved.tokenizer.key)
        if fingerprint and (table := await self._named(name)):
            return _fitting(table, name, resolved, fingerprint)
        inputs = Inputs(resolved.recipe, self._cache.uploads)
        async with closed_in_thread(self._cache.scratch.folder()) as folder:
            if missing := await self._cache.in_thread(inputs.hold, folder, resolved.downloads):
                await self._tools.pool.warm()
                return Missing(missing)
            await asyncio.to_thread(inputs.check_before)
            loaded = await self._tools.run(OpenTask(resolved.tokenizer, folder), caller)
            await self._tools.remember(resolved, loaded["fingerprint"])
            if (table := await self._named(name)) is None:
                terms, files = await asyncio.to_thread(_terms, name, resolved, loaded, folder)
                await asyncio.to_thread(inputs.check_after)
                # No put could enter a table whose `exclude` cannot be read.
                async with excluded_tables(self._cache, resolved.recipe.exclude):
                    table = await self._create(name, terms, files, caller)
        return _fitting(table, name, resolved, loaded["fingerprint"])

    async def _create(
        self, name: str, terms: Terms, files: dict[str, bytes], caller: str
    ) -> LiveTable:
        self._naming.check_kept(await self._naming.kept_bytes() + sum(map(len, files.values())))
        id = await self._live.create(terms, files)
        if await self._cache.names.create(name, id) == id:
            logs.event("live_opened", dataset=id, names=[name], caller=caller)
        else:  # Another writer was first.
            await self._live.remove(id)
        return await self.join(name)

    async def _named(self, name: str) -> LiveTable | None:
        """The live table, open or sealed, that a name stands for. None if the name is free."""
        if (id := await self._cache.names.lookup(name)) is None:
            return None
        ids = [id] if await self._live.find(id) else await self._live.sealed_into(id)
        if tables := [await self._live.get(each) for each in ids]:
            return max(tables, key=lambda table: table.terms["name"] == name)
        raise InvalidRequest(
            f"The name {name!r} belongs to the table {id}, which is not a live one. Choose another "
            "name, or remove that name or its table first."
        )


def _terms(
    name: str, resolved: ResolvedRecipe, loaded: dict[str, Any], folder: Path
) -> tuple[Terms, dict[str, bytes]]:
    """A new table's terms and files. It keeps a tokenizer's files, since uploads are evicted."""
    tokenizer, fingerprint = resolved.tokenizer, loaded["fingerprint"]
    paths = {digest: place for _, place, digest in tokenizer.files}
    paths |= {copy: folder / copy for copy in loaded["copies"]}
    terms = {
        "name": name,
        "created": time.time(),
        "recipe": resolved.describe(fingerprint),
        "identity": resolved.identity(fingerprint),
        "versions": library_versions(),
        "model": loaded["model"],
        "is_processor": loaded["is_processor"],
        "tokenizer": {
            "label": tokenizer.label,
            "commit": tokenizer.commit,
            "files": [[own_name, digest] for own_name, _, digest in tokenizer.files],
        },
        "copies": loaded["copies"],
        "files": {
            stored: {"digest": file_digest(path), "size": path.stat().st_size}
            for stored, path in paths.items()
        },
    }
    return terms, {stored: path.read_bytes() for stored, path in paths.items()}


def _fitting(table: LiveTable, name: str, resolved: ResolvedRecipe, fingerprint: str) -> LiveTable:
    """Returns the table, or raises if a writer with this recipe would make other rows."""
    theirs, ours = table.terms["identity"], resolved.identity(fingerprint)
    held, asked = table.terms["recipe"], resolved.describe(fingerprint)
    differences = [
        f"{option} is {held[option]!r:.80} in the table and {asked[option]!r:.80} here"
        for option in option_names(Recipe)
        if _plain(theirs["options"].get(option)) != _plain(ours["options"].get(option))
    ]
    if theirs["tokenizer"] != fingerprint:
        differences.append(f"its tokenizer, {held['tokenizer']['path']}, is another than this one")
    if differences:
        raise InvalidRequest(
            f"The live table {name!r} has other options: {'; '.join(differences)}. Pass the "
            "table's, choose another name, or remove the table with `calibfeed rm`. A writer that "
            "passes only the name joins the table as it is."
        )
    return table


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
