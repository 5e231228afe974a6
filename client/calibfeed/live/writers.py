"""The handles that add rows to a live table, and seal it."""

import json
import secrets
from typing import Any, Generic, TypeVar

from calibfeed.contract.errors import CalibfeedError
from calibfeed.contract.plan import label
from calibfeed.dataset import AsyncDataset, Dataset, Description
from calibfeed.inspect.report import Report
from calibfeed.live.opening import open_table
from calibfeed.live.records import put_messages
from calibfeed.live.sender import Sender
from calibfeed.transport.cancellation import cancelling, in_thread
from calibfeed.transport.connection import Connection
from calibfeed.v1 import live_pb2

D = TypeVar("D", bound=Description)


class _BaseWriter(Generic[D]):
    """A live table's id and the way to its server. Threads may share it, and it can be pickled."""

    _kind: type[D]

    def __init__(
        self, connection: Connection, name: str, tokenizer: Any, options: dict[str, Any]
    ) -> None:
        opened = open_table(connection, name, tokenizer, options)
        self.name = name
        self.id: str = opened.live_id  # The sealed table has another, which follows its rows.
        self.sealed: bool = opened.sealed  # As far as this writer has seen.
        self._connection = connection
        self._sender = Sender()

    def _put(self, records: Any, key: str | None, note: str = "") -> Report:
        # Without the caller's key, one of our own makes the retries of this call safe.
        key = secrets.token_hex(16) if key is None else label("key", key)
        messages, metadata = put_messages(self.id, key, records, note), self._connection.metadata

        def attempt(stub: Any, _: object) -> Any:
            if len(messages) == 1:
                return self._sender.send(stub, messages[0], metadata)
            with cancelling(call := stub.Put.future(iter(messages), metadata=metadata)):
                return call.result()

        answer = self._connection.retry(attempt)
        facts = {"key": key, "first_row": answer.first_row, "repeated": answer.repeated}
        return Report(json.loads(answer.report_json) | facts)

    def _keys(self) -> set[str]:
        return {key for message in self._listed() for key in message.keys}

    def _listed(self) -> list[live_pb2.ListPutsResponse]:
        return self._connection.stream("ListPuts", live_pb2.ListPutsRequest(live_id=self.id), list)

    def _seal(self) -> D:
        messages = self._connection.stream("Seal", live_pb2.SealRequest(live_id=self.id), list)
        if not (messages and messages[-1].HasField("dataset")):
            raise CalibfeedError("The server ended Seal without a table. See its log.")
        self.sealed = True
        return self._kind(self._connection, messages[-1].dataset)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r}, id={self.id!r})"


class Writer(_BaseWriter[Dataset]):
    """Adds rows to a live table. It comes from `Client.writer`."""

    _kind = Dataset

    def put(self, records: Any, *, key: str | None = None) -> Report:
        """Adds the rows of these records, all or none, and says what became of them.

        `records` is what `Source(rows=)` takes, such a `Source`, or a batch of tokens. The rows are
        durable when this returns. If the table has `key`, nothing is added, and the earlier put's
        report comes back with `repeated` set.
        """
        return self._put(records, key)

    def keys(self) -> set[str]:
        """The keys of all puts so far, by any writer."""
        return self._keys()

    def seal(self) -> Dataset:
        """Ends the table for all writers and readers, and returns it as an ordinary one."""
        return self._seal()


class AsyncWriter(_BaseWriter[AsyncDataset]):
    """`Writer` with coroutines."""

    _kind = AsyncDataset

    async def put(self, records: Any, *, key: str | None = None) -> Report:
        return await in_thread(lambda: self._put(records, key))

    async def keys(self) -> set[str]:
        return await in_thread(self._keys)

    async def seal(self) -> AsyncDataset:
        return await in_thread(self._seal)
