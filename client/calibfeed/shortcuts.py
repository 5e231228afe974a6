"""From a source to this rank's batches in one call."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from calibfeed.calls import Calls
from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.keywords import refuse_unknown
from calibfeed.contract.options import option_names
from calibfeed.contract.table_addresses import table_in
from calibfeed.dataset import Dataset, loader_option_names, loader_options, require_torch
from calibfeed.recipe import Recipe, Source
from calibfeed.transport.connection import Connection
from calibfeed.transport.tls import FilePath, Tls

if TYPE_CHECKING:
    from calibfeed.loading.torch_loader import Loader


def loader(
    source: Any,
    *,
    server: str | None = None,
    auth_token: str | None = None,
    tls: bool | FilePath | Tls | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Loader:
    """Prepares `source` and returns a DataLoader of this rank's share.

    It takes the options of `Client`, `Recipe` and `Dataset.loader`. `source` may also be a whole
    `Recipe`.
    """
    recipe, for_loader = _split(source, options)
    connection = Connection.to(server, auth_token=auth_token, tls=tls, timeout=timeout)
    # A mistake in these must not cost a build.
    loader_options(for_loader).check_server(embedded=connection.embedded)
    require_torch()
    dataset = Calls(connection, Dataset).prepare(recipe, lambda: importlib.import_module("torch"))
    return dataset.loader(**for_loader)


def _split(source: Any, options: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    recipe_names = ["tokenizer", *option_names(Recipe)]
    known = [*recipe_names, *loader_option_names(), "server", "auth_token", "tls", "timeout"]
    for name in options:
        if name not in known and name in option_names(Source):
            raise InvalidRequest(
                f"{name}= belongs to a source. Write calibfeed.Source(path, {name}=...) in place "
                "of the path."
            )
    refuse_unknown(options, known, "calibfeed.loader")
    for_recipe = {name: value for name, value in options.items() if name in recipe_names}
    for_loader = {name: value for name, value in options.items() if name not in recipe_names}
    if isinstance(source, Recipe):
        if for_recipe:
            raise InvalidRequest(
                f"The Recipe already settles {', '.join(for_recipe)}. Set it there."
            )
        return source, for_loader
    given = source if isinstance(source, (list, tuple)) else [source]
    if "tokenizer" not in for_recipe and not all(table_in(getattr(s, "path", s)) for s in given):
        raise InvalidRequest(
            "Pass tokenizer=: a Hub id, a folder or a loaded tokenizer. For a recipe file, pass "
            "Recipe.load(path) as the source."
        )
    return Recipe(source, **for_recipe), for_loader
