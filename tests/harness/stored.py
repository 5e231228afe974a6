"""Tables put straight into a cache, for tests that need no tokenizer."""

import numpy as np

from calibfeed_server.store.table import TABLE_FILE, Row, TableWriter


def row(ids, number=0, **columns):
    return Row(np.asarray(ids, np.int32), 0, [len(ids)], [0], [number], **columns)


async def publish(cache, settings, id, rows, beside=None):
    with cache.scratch.folder() as scratch:
        folder = scratch / "table"
        folder.mkdir()
        for name, data in (beside or {}).items():
            (folder / name).write_bytes(data)
        with TableWriter(folder / TABLE_FILE, settings, loss_mask=False) as writer:
            for number, ids in enumerate(rows):
                writer.append(row(ids, number))
        return await cache.publish(folder, {"id": id, "num_rows": len(rows)})


def flip_byte(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 1]))
