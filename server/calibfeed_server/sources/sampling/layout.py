"""Which files of a folder hold records, and which split each belongs to. Only names are used."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.formats import FORMATS, format_of
from calibfeed.contract.media_files import is_metadata, media_kind
from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Source
from calibfeed_server.sources.sampling.splits import (
    Slice,
    default_split,
    no_such_split,
    parse_split,
)

STATE_FILE = "state.json"

_SAVED_SHARD = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)
_LEFT_BY_WINDOWS = ("thumbs.db", "desktop.ini")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class Selection:
    """The rows `rows` of the files `names`, read one after another."""

    names: tuple[str, ...]
    rows: Slice


def split_media(names: Sequence[str], source: Source) -> tuple[list[str], list[str]]:
    """The files that may hold records, and the media. Beside media, a metadata file is chosen.

    If there is nothing but media, each image or clip is a record.
    """
    media = [name for name in names if media_kind(name)]
    others = [name for name in names if not media_kind(name)]
    beside = (name for name in others if posixpath.basename(name).lower() not in _LEFT_BY_WINDOWS)
    if media and not source.format and not any(map(may_be_data, beside)):
        return media, media
    described = [one for one in others if media and is_metadata(one) and format_of(one, rare=False)]
    return (described or others, media) if others else (media, [])


def select(names: Sequence[str], source: Source, notes: list[str]) -> tuple[Selection, ...]:
    saved = saved_shards(names)
    data = [name for shards in saved.values() for name in shards] or _data(names, source, notes)
    is_dict = "dataset_dict.json" in names and bool(saved)
    if source.split is None:
        if not is_dict:
            return (Selection(tuple(data), Slice()),)
        split = default_split(saved, source.label)
        if len(saved) > 1:
            notes.append(f"{source.label} has the splits {', '.join(saved)}; {split} was read.")
        return (Selection(tuple(saved[split]), Slice()),)
    selections = []
    for part in parse_split(source.split):
        if is_dict and part.name not in saved:
            raise no_such_split(part.name, saved, source.label)
        chosen = saved[part.name] if is_dict else _named(data, part.name, source.label)
        selections.append(Selection(tuple(chosen), part.rows))
    return tuple(selections)


def saved_shards(names: Sequence[str]) -> dict[str, list[str]]:
    """The shards of each `save_to_disk` folder. The cache files that lie beside them are not."""
    known = set(names)
    folders: dict[str, list[str]] = {}
    for name in names:
        folder, base = posixpath.split(name)
        if _SAVED_SHARD.fullmatch(base) and posixpath.join(folder, STATE_FILE) in known:
            folders.setdefault(folder, []).append(name)
    return folders


def may_be_data(name: str) -> bool:
    """False for a README, a licence and the like, whose endings are those of data files."""
    return not _ABOUT_THE_DATA.fullmatch(posixpath.basename(name))


def named_splits(names: list[str]) -> dict[str, list[str]]:
    """The files of train, validation and test, for those of the three that the names mention."""
    return {word: files for word in _SPLIT_WORDS if (files := _mentioning(names, word))}


def _data(names: Sequence[str], source: Source, notes: list[str]) -> list[str]:
    if len(names) == 1 or (names and all(map(media_kind, names))):
        return list(names)
    others = [name for name in names if may_be_data(name)]
    data = [name for name in others if source.format or format_of(name, rare=False)]
    data = data or [name for name in others if format_of(name)]
    if not data:
        raise InvalidRequest(
            f"No file in {source.label} has the ending of a data file. Pass format= "
            f"({', '.join(FORMATS)})."
        )
    if len(data) < len(names):
        left_out = sorted(set(names) - set(data))
        notes.append(
            f"Of the files in {source.label}, {counted(len(left_out), 'was', 'were')} left out "
            f"as not data, such as {left_out[0]}."
        )
    return data


def _named(names: list[str], split: str, label: str) -> list[str]:
    found = named_splits(names)
    if split == "train" and (len(names) == 1 or not found):
        return names
    chosen = _mentioning(names, split)
    if not chosen:
        raise no_such_split(split, found or ["train"], label)
    return chosen


def _mentioning(names: list[str], split: str) -> list[str]:
    """Files in a folder of the split's name or, failing that, with it as a word in their path."""
    words = "|".join(map(re.escape, _SPLIT_WORDS.get(split, (split,))))
    for pattern in (rf"(^|/)({words})/", rf"(^|[-._ /0-9])({words})($|[-._ /0-9])"):
        if found := [name for name in names if re.search(pattern, name, re.IGNORECASE)]:
            return found
    return []
