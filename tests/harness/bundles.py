"""Takes a bundle apart and puts it together with `tarfile`, as someone who edits one would."""

import hashlib
import io
import json
import tarfile


def members(path):
    with tarfile.open(path) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


def packed(files, **attributes):
    """The bytes of an archive of `files`. `attributes` are set on the last one's header."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for number, (name, data) in enumerate(files.items(), 1):
            info = tarfile.TarInfo(name)
            info.size = len(data)
            for key, value in attributes.items() if number == len(files) else ():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def signed(document, **changes):
    """A JSON document with these changes, and a checksum that fits them."""
    fields = {key: value for key, value in json.loads(document).items() if key != "checksum"}
    fields |= changes
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    return json.dumps({**fields, "checksum": hashlib.sha256(canonical).hexdigest()}).encode()


def with_files(files, changed):
    """A bundle's files with `changed` among them, and a manifest that vouches for all."""
    files = files | changed
    listed = {
        name: {"digest": hashlib.sha256(data).hexdigest(), "size": len(data)}
        for name, data in list(files.items())[2:]
    }
    return files | {"manifest.json": signed(files["manifest.json"], files=listed)}
