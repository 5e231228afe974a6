"""Lets the tests' own helpers work on the oldest packages that calibfeed allows."""

import inspect

import pyarrow as pa
from click import testing


def part_clicks_streams(patch):
    """Before click 8.2, a result has either stderr by itself or both streams together."""
    if "mix_stderr" in (names := inspect.signature(testing.CliRunner).parameters):
        defaults = [False if name == "mix_stderr" else one.default for name, one in names.items()]
        patch.setattr(testing.CliRunner.__init__, "__defaults__", tuple(defaults))
        patch.setattr(testing.Result, "output", property(lambda self: self.stdout + self.stderr))


def let_transformers_ask_for_autocast():
    """Its models name a device when they ask, which torch takes only from 2.4 on."""
    import torch

    if torch.__version__ < "2.4":
        torch.is_autocast_enabled = lambda device="cpu": torch.is_autocast_cpu_enabled()


def pillow_processor(name):
    """The image processor that needs no torchvision. At first, that one had the plain name."""
    import transformers

    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def arrow_table(rows):
    """A table whose objects have their keys in the order first seen. pyarrow 21 would sort them."""
    fields = pa.Table.from_pylist(rows).schema
    schema = [(f.name, _ordered(f.type, [row.get(f.name) for row in rows])) for f in fields]
    return pa.Table.from_pylist(rows, pa.schema(schema))


def _ordered(kind, values):
    values = [value for value in values if value is not None]
    if pa.types.is_list(kind):
        return pa.list_(_ordered(kind.value_type, [item for value in values for item in value]))
    if pa.types.is_struct(kind):
        keys = dict.fromkeys(key for value in values for key in value)
        return pa.struct([(k, _ordered(kind[k].type, [v.get(k) for v in values])) for k in keys])
    return kind
