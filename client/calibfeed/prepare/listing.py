"""The files of one source, as the file system shows them now.

A folder may hold very many, and every Prepare looks at each. So a file costs one `stat` and little
else here: no `Path`, and no number turned into text.
"""

import errno
import operator
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

# The parts of a file's signature, which changes whenever it is written to or replaced.
State = tuple[int, ...]
_state_of = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class BrokenLink(Exception):
    """Holds the path of a folder's entry that leads to nothing."""


class Listing:
    """Files by their names below `root`. It iterates over the names in reading order."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.real_root = os.path.realpath(root)
        self.states: dict[str, State] = {}
        self.linked: dict[str, str] = {}  # The real paths of the files that a link leads to.
        self._real_folders: dict[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.states))

    def __len__(self) -> int:
        return len(self.states)

    def real(self, name: str) -> str:
        """A file's path without links."""
        return self.linked.get(name) or os.path.join(self.real_root, name)

    def signature(self, name: str) -> str:
        """What `signature_of` gave for the file when it was listed."""
        return ":".join(map(str, self.states[name]))

    def add_file(self, name: str) -> None:
        folder, _, base = name.rpartition("/")
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(os.path.join(self.real_root, folder))
        path = os.path.join(self._real_folders[folder], base)
        if os.path.islink(path):
            path = os.path.realpath(path)
        if path != self.real(name):
            self.linked[name] = path
        self.states[name] = _state_of(os.stat(path))

    def add_folder(self, prefix: str = "", above: tuple[str, ...] = ()) -> None:
        """Adds all files below a folder but the hidden ones. `prefix` is empty or ends in "/"."""
        folder = os.path.join(self.root, prefix)
        real = os.path.realpath(folder)
        if real in above:
            return
        behind_link = os.path.join(real, "") != os.path.join(self.real_root, prefix)
        left_out: tuple[str, ...] = (".", "__")
        if os.path.exists(os.path.join(folder, "state.json")):
            left_out += ("cache-",)  # `datasets` leaves the results of map() beside a saved set.
        folders = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(left_out):
                    continue
                try:
                    status = os.stat(entry.path)
                except OSError as error:
                    if error.errno in _LEADS_NOWHERE:
                        raise BrokenLink(entry.path) from None
                    raise
                name = prefix + entry.name
                if stat.S_ISREG(status.st_mode):
                    self.states[name] = _state_of(status)
                    if entry.is_symlink():
                        self.linked[name] = os.path.realpath(entry.path)
                    elif behind_link:
                        self.linked[name] = os.path.join(real, entry.name)
                elif stat.S_ISDIR(status.st_mode):
                    folders.append(f"{name}/")
        for below in folders:
            self.add_folder(below, (*above, real))
