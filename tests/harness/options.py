"""Every option of `Source` and `Recipe`, with values that follow from its definition."""

import contextlib
import inspect

import pytest

from calibfeed import InvalidRequest, Recipe, Source
from calibfeed.contract.options import option_fields
from calibfeed.contract.recipe import COMPATS
from calibfeed.prepare.paths import could_be_name

every_option = pytest.mark.parametrize(
    ("kind", "field"),
    [
        pytest.param(kind, field, id=f"{kind.__name__}.{field.name}")
        for kind in (Source, Recipe)
        for field in option_fields(kind)
    ],
)

# Values by their shape. An option that accepts none of them needs one more here.
_SHAPES = [True, False, 7, 9, 0.25, 0.5, ";", "|", "cp1252", "utf-16", "train", "test"]
_SHAPES += ["org/set@train", "org/set@test", ["a"], ["b", "c"], {"a": 1}, {"a": 2}]
_SHAPES += [[("a", ">", 1)], [("a", "in", ["1", 1.5]), ("b.c", "!=", True)]]


def recipes_with(kind, field, path, tokenizer, accepts=lambda recipe: True):
    """A recipe that leaves the option at its default, and a list of those that set it.

    They have a `compat` or a `text` only if the option needs one.
    """
    check = field.metadata["check"]
    choices = inspect.getclosurevars(check).nonlocals.get("choices", _SHAPES)

    def make(setting, needed):
        of_source, of_recipe = (setting, {}) if kind is Source else ({}, setting)
        if "text" in needed:
            return Recipe(Source(path, **needed, **of_source), tokenizer=tokenizer, **of_recipe)
        return Recipe([Source(path, **of_source), path], tokenizer=tokenizer, **needed | of_recipe)

    for needed in [{}, {"text": "a"}, *({"compat": name} for name in COMPATS)]:
        found = {}
        for choice in choices:
            with contextlib.suppress(InvalidRequest):
                value = check(field.name, choice)
                if isinstance(value, Source) and not could_be_name(value.path):
                    continue  # A recipe file would spell a relative path in another way.
                if value != field.default and accepts(recipe := make({field.name: value}, needed)):
                    found[repr(value)] = recipe
        if found:
            return make({}, needed), list(found.values())
    return pytest.fail(f"No sample value suits {field.name}. Add one to _SHAPES in {__file__}.")
