"""The tables that a recipe names: in `exclude`, as sources, and as its tokenizer.

Each name is looked up once and replaced by its id, so it does no harm if it moves afterwards.
"""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from calibfeed.contract.errors import InvalidRequest, NotFound
from calibfeed.contract.recipe import Files, Recipe, Source
from calibfeed.contract.table_addresses import SCHEME, table_in
from calibfeed_server.rpc.table_tokenizers import tokenizer_files
from calibfeed_server.store.local.cache import Cache
from calibfeed_server.store.local.readers import Opened
from calibfeed_server.store.scratch import closed_in_thread


@dataclass(frozen=True)
class Fixed:
    """A recipe that names tables only by their whole ids."""

    recipe: Recipe
    ids: bytes = b""  # What its names stood for, which tells equal requests apart.
    notes: tuple[str, ...] = ()


@contextlib.asynccontextmanager
async def with_table_ids(recipe: Recipe, cache: Cache) -> AsyncIterator[Fixed]:
    """Fixes a recipe's tables to their ids, and keeps those that it reads in the cache folder."""
    own_tokenizer = table_in(_label(recipe.tokenizer))
    read = [own_tokenizer, *(table_in(source.path) for source in recipe.all_sources)]
    references = [each for each in dict.fromkeys([*recipe.exclude, *read]) if each is not None]
    if not references:
        yield Fixed(recipe)
        return
    ids = {reference: await cache.expand(reference) for reference in references}
    async with contextlib.AsyncExitStack() as stack:

        async def opened(reference: str, needed: bool) -> Opened | None:
            try:
                return await stack.enter_async_context(cache.reading(ids[reference]))
            except NotFound as error:
                if needed:
                    raise NotFound(f"{SCHEME}{reference} cannot be read. {error}") from None
                return None  # The recipe is resolved, and its own table may still be cached.

        sources, notes = [], []
        for number, source in enumerate(recipe.all_sources):
            if (reference := table_in(source.path)) is not None:
                if table := await opened(reference, needed=source.revision is None):
                    ids[reference] = table.manifest["id"]  # A live id stands for its seal's.
                    _refuse_media(source, table)
                    if number < len(recipe.sources):  # The sample of `like` gives no rows.
                        notes += _compare_masks(source, table, recipe)
                source = replace(source, path=SCHEME + ids[reference])
            sources.append(source)
        tokenizer = recipe.tokenizer
        if own_tokenizer is not None:
            _refuse_text(recipe)
            if table := await opened(own_tokenizer, needed=isinstance(tokenizer, str)):
                holder = await stack.enter_async_context(closed_in_thread(cache.scratch.folder()))
                tokenizer = await cache.in_thread(tokenizer_files, table, cache.uploads, holder)
        exclude = tuple(ids[reference] for reference in recipe.exclude)
        fixed = recipe.with_all_sources(sources, tokenizer=tokenizer, exclude=exclude)
        yield Fixed(fixed, " ".join(ids.values()).encode(), tuple(notes))


def _label(tokenizer: str | Files) -> str:
    """A resolved recipe names a table's tokenizer by files, which have its address as a label."""
    return tokenizer.label if isinstance(tokenizer, Files) else tokenizer


def _refuse_media(source: Source, table: Opened) -> None:
    if table.table.packed is not None:
        raise InvalidRequest(
            f"{source.label} cannot be a source: its rows hold images or audio, labels or token "
            "types, which would no longer fit their tokens once these are cut or packed. Put the "
            "sources of its recipe (`calibfeed show --recipe`) into this one."
        )


def _compare_masks(source: Source, table: Opened, recipe: Recipe) -> list[str]:
    """Raises if the recipe asks for a mask that the table lacks. Returns a note if it drops one."""
    masked = table.table.loss_mask is not None
    if recipe.loss_mask and not masked:
        raise InvalidRequest(
            f"{source.label} has no loss mask, and its ids do not say which are the assistant's. "
            "Leave out loss_mask=, or make that table with it."
        )
    note = f"{source.label} has a loss mask, which is left out. loss_mask='assistant' keeps it."
    return [note] if masked and not recipe.loss_mask else []


def _refuse_text(recipe: Recipe) -> None:
    if others := [source for source in recipe.all_sources if table_in(source.path) is None]:
        raise InvalidRequest(
            f"A table's copy of its tokenizer only serves {SCHEME} sources, and "
            f"{others[0].label:.200} is none. Pass the model's own tokenizer."
        )
