"""A relay on loopback that holds all bytes for half a round trip in each direction."""

import asyncio
import contextlib
import json
import sys
import time


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        with contextlib.closing(writer):
            while (item := await under_way.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1024**2):
            under_way.put_nowait((time.monotonic() + delay, data))
    under_way.put_nowait((0.0, b""))
    await delivering


async def _relay(port: int, round_trip: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        delay = round_trip / 2
        await asyncio.gather(_carry(reader, far_writer, delay), _carry(far_reader, writer, delay))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    print("port", server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(**json.loads(sys.argv[1])))
