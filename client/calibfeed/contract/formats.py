"""The table of file formats, with what both ends know of each: its name and its files' names.

The server's module `sources/formats/NAME.py` reads the format, writes it, or does both.
"""

from dataclasses import dataclass

from calibfeed.contract.options import one_of


@dataclass(frozen=True)
class Format:
    endings: tuple[str, ...]  # An export is known by the first.
    read: bool = True
    written: bool = False
    files: tuple[str, ...] = ()  # What an export holds, if it is a folder.
    beside: tuple[str, ...] = ()  # The endings of its files, if it is several with one stem.
    # Endings that count in a folder only if no file there has a usual one, and not in a Hub id. A
    # new ending goes here, so that no stored recipe gains files or changes its meaning.
    rare_endings: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        """What a server calls each file of an export."""
        return self.files or self.beside or ("",)


DATASETS_FILES = ("data-00000-of-00001.arrow", "state.json", "dataset_info.json")
TABLE = {
    "jsonl": Format((".jsonl", ".ndjson"), written=True),
    "json": Format((".json",)),
    "parquet": Format((".parquet", ".pq"), written=True),
    "arrow": Format((".arrow", ".feather")),
    "csv": Format((".csv",)),
    "tsv": Format((".tsv", ".tab")),
    "datasets": Format(("",), read=False, written=True, files=DATASETS_FILES),
    "text": Format(
        (".txt", ".text", ".raw", ".md"), written=True, rare_endings=(".utf8", ".tokens")
    ),
    "safetensors": Format((".safetensors",), read=False, written=True),
    "npy": Format((".npy",), read=False, written=True),
    "megatron": Format((".bin",), read=False, written=True, beside=(".bin", ".idx")),
}
FORMATS = tuple(name for name, format in TABLE.items() if format.read)
EXPORT_FORMATS = tuple(name for name, format in TABLE.items() if format.written)
# A whole table as one file, for `import`. It is no format of records, so the store writes it.
BUNDLE = "calibfeed"
EXPORTS = {name: TABLE[name] for name in EXPORT_FORMATS} | {BUNDLE: Format((".calibfeed",))}
check_export_format = one_of(*EXPORTS)

_BY_ENDING = {ending: name for name in FORMATS for ending in TABLE[name].endings}
_BY_RARE_ENDING = {ending: name for name in FORMATS for ending in TABLE[name].rare_endings}


def format_of(file_name: str, *, rare: bool = True) -> str | None:
    """The format in which a file of this name is read, if its ending names one."""
    # It runs for each file of a folder, for which `pathlib` is too slow.
    stem, _, last = file_name.lower().rstrip("/").rpartition("/")[2].rpartition(".")
    if last in ("gz", "gzip", "zst", "zstd"):
        stem, _, last = stem.rpartition(".")
    if not stem:
        return None
    return _BY_ENDING.get(f".{last}") or (_BY_RARE_ENDING.get(f".{last}") if rare else None)
