"""Fixes the tables that a recipe names to their ids, once, so that a name may move afterwards."""

from dataclasses import replace

from calibfeed.contract.recipe import Recipe
from calibfeed_server.store.local.cache import Cache


async def with_table_ids(recipe: Recipe, cache: Cache) -> Recipe:
    if not recipe.exclude:
        return recipe
    return replace(recipe, exclude=tuple([await cache.expand(each) for each in recipe.exclude]))
