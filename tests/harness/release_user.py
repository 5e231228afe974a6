"""What a user of the release does. It runs under the release and under today's code alike."""

import dataclasses
import hashlib
import importlib
import inspect
import itertools
import json
import pkgutil
import re
import sys
from pathlib import Path

import calibfeed

PLANS = {
    "contiguous": {"batch_size": 2, "dp_rank": 1, "dp_size": 2},
    "shuffled": {"batch_size": 2, "layout": "strided", "order": "shuffled", "dp_size": 1},
    "dynamic": {"batch_size": 2, "layout": "dynamic", "job": "j", "dp_rank": 0, "dp_size": 2},
}


def recipe(sources, **options):
    return calibfeed.Recipe([calibfeed.Source(**source) for source in sources], **options)


def hashed(batches):
    return [
        {
            name: [str(array.dtype), list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]
            for name, array in batch.items()
        }
        for batch in batches
    ]


def content(table):
    return {"digest": table.digest, "batches": hashed(table.numpy(batch_size=2, dp_size=1))}


def prepare(address, recipes, folder=None):
    """Prepares and reads each recipe. With a `folder`, its resolved recipe is saved there."""
    found = {}
    for name, arguments in recipes.items():
        table = calibfeed.Client(address).prepare(recipe(**arguments))
        found[name] = {"id": table.id, "content": content(table)}
        if folder:
            table.recipe.save(Path(folder) / f"{name}.yaml")
    return found


def stop_in_mid_pass(address, id):
    """Pins a table. For each plan: the state after two batches, and the batches that are due."""
    table, stopped = calibfeed.Client(address).pin(id), {}
    for name, plan in PLANS.items():
        # A group that is alone in its job gets every batch, in order.
        whole = table.numpy(**plan | ({"job": "whole"} if "job" in plan else {}))
        loader = table.numpy(**plan)
        assert len(list(itertools.islice(loader, 2))) == 2
        stopped[name] = {"state": loader.state_dict(), "rest": hashed(whole)[2:]}
    return stopped


def resume(table, name, state):
    loader = table.numpy(**PLANS[name])
    loader.load_state_dict(state)
    return hashed(loader)


def read_after_eviction(address, path):
    """The errors, if any, of a recipe file's loader once its table is gone, and of the file."""
    client, errors = calibfeed.Client(address), []
    table = client.prepare(calibfeed.Recipe.load(path))
    client.remove(table.id)
    for step in (lambda: list(table.numpy()), lambda: client.prepare(calibfeed.Recipe.load(path))):
        try:
            step()
        except calibfeed.CalibfeedError as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors


def other_calls(address, arguments, folder):
    """What the calls beside Prepare and Fetch give, as far as it is the same on any server."""
    client = calibfeed.Client(address)
    table = client.prepare(recipe(**arguments))
    table.export(Path(folder) / "export.jsonl", overwrite=True)
    return {
        "rows": [dataclasses.asdict(row) for row in table.rows([0, 3])],
        "export": (Path(folder) / "export.jsonl").read_text(),
        "again": client.prepare(table.recipe).id == table.id,
        "listed": table.id in [each.id for each in client.datasets()],
        "pinned": client.pin(table.id).pinned,
        "collected": table.id in client.gc().dataset_ids,
        "preset": "c4" in [preset.name for preset in client.presets()],
    }


def list_and_read(address, id):
    """What `ls` prints, and for two layouts the number of a table's batches, or the error."""
    from click.testing import CliRunner

    from calibfeed.cli import main

    listed = CliRunner().invoke(main, ["ls", "--server", address], catch_exceptions=False).output
    table, batches = calibfeed.Client(address).dataset(id), []
    for plan in ({"layout": "strided"}, {"layout": "dynamic", "job": id}):
        try:
            batches.append(sum(1 for _ in table.numpy(**plan)))
        except calibfeed.CalibfeedError as error:
            batches.append(str(error))
    return {"listed": listed, "batches": batches}


def public_names(manual):
    """Every name that programs, shell scripts and deployments may rely on."""
    return sorted({*_python_names(manual), *_flags(), *_variables()})


def _python_names(manual):
    from calibfeed.dataset import Dataset, loader_option_names

    things = {name: getattr(calibfeed, name) for name in calibfeed.__all__}
    for path in re.findall(r"\bcalibfeed(?:_server)?(?:\.\w+)+", manual):
        if (thing := _imported(path)) is not None:
            things[path] = thing
    for module in map(importlib.import_module, ("calibfeed.errors", "calibfeed.recipe")):
        for name, thing in vars(module).items():
            defined = getattr(thing, "__module__", None) == module.__name__ and name[0].isupper()
            if defined or name in getattr(module, "__all__", ()):
                things[f"{module.__name__}.{name}"] = thing
    # Classes that callers get but never import are known by their own names, wherever they lie.
    for path in Path(inspect.getfile(Dataset)).parent.rglob("*.py"):
        pattern = r"^class (\w*Loader|Row|Piece|TensorInfo|Report|Preset|Collected)\b"
        for name in re.findall(pattern, path.read_text(), re.MULTILINE):
            module = ".".join(path.relative_to(Path(calibfeed.__path__[0]).parent).parts)
            if not name.startswith(("_", "Base")):
                things[name] = getattr(importlib.import_module(module.removesuffix(".py")), name)
    for name, thing in things.items():
        yield from _members(name, thing)
    yield from (f"loader option {name}" for name in loader_option_names())


def _imported(path):
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _members(name, thing):
    yield name
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        for place, (word, parameter) in enumerate(inspect.signature(thing).parameters.items()):
            yield f"{name}({word})"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name}({word} at {place})"
    elif inspect.isclass(thing):
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("calibfeed")]
        made_by_callers = name in calibfeed.__all__ and "Dataset" not in name
        for member in {member for kind in ours for member in vars(kind)}:
            if not member.startswith("_") or (member == "__init__" and made_by_callers):
                yield from _members(f"{name}.{member}", getattr(thing, member))
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))


def _flags():
    import click

    from calibfeed import cli
    from calibfeed_server import __main__ as server

    [group], [serve] = (
        {one for one in vars(module).values() if isinstance(one, click.Command)}
        for module in (cli, server)
    )
    context = click.Context(group)
    commands = {name: group.get_command(context, name) for name in group.list_commands(context)}
    for name, command in (commands | {"": group, "server": serve}).items():
        for option in command.params:
            if isinstance(option, click.Option):
                spellings = [*option.opts, *option.secondary_opts, option.envvar]
                yield from (f"calibfeed {name} {one}" for one in spellings if one)


def _variables():
    """Those that are read by name. The server's follow from its flags."""
    for path in Path(calibfeed.__path__[0]).parents[1].glob("[cs]*/calibfeed*/**/*.py"):
        yield from re.findall(r"""["'](CALIBFEED_[A-Z_]+)["']""", path.read_text())


if __name__ == "__main__":
    root, function, arguments = sys.argv[1:]
    assert Path(calibfeed.__file__).is_relative_to(root), f"{calibfeed.__file__} is not in {root}"
    print(json.dumps(globals()[function](*json.loads(arguments))))
