"""Reads what a quantizer saved."""

from safetensors.torch import load_file

# Two layers, each with four attention and three feed-forward projections.
PROJECTIONS = 14


def saved_tensors(folder, suffix):
    """The tensors under `folder` whose names end in `suffix`."""
    files = [load_file(path) for path in folder.rglob("*.safetensors")]
    return {name: file[name] for file in files for name in file if name.endswith(suffix)}
