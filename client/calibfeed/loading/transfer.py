"""What to ask the server next, and what its answers mean. The I/O is elsewhere."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import grpc

from calibfeed.contract.errors import CalibfeedError, NotFound
from calibfeed.contract.plan import MOST_CLAIMS, Position
from calibfeed.contract.plurals import counted
from calibfeed.contract.wire.batches import decode_block, encode_plan
from calibfeed.contract.wire.blocks import Block
from calibfeed.contract.wire.framing import Received
from calibfeed.loading.claim_size import ClaimSize
from calibfeed.loading.feed import Feed
from calibfeed.loading.options import LoaderOptions
from calibfeed.v1 import fetch_pb2

# A table can be evicted again between its rebuild and the next Fetch, but not for ever.
_MOST_RESTORES = 3


class Transfer:
    """One pass over a share, across as many Fetch calls as it takes."""

    def __init__(
        self,
        feed: Feed,
        options: LoaderOptions,
        start: Position,
        *,
        extra_tensors: list[str],
        summarize: bool,
        job_token: str,
        on_job_token: Callable[[str], None],
    ) -> None:
        self.feed = feed
        self.summary: fetch_pb2.Share | None = None
        self.model: dict[str, Any] | None = None  # News of how to batch a live table's media.
        self.done = False
        self._more = False
        self._options = options
        self._on_job_token = on_job_token
        self._retrier = feed.connection.retrier()
        self._restores = 0
        self._pieces: list[Received] = []
        self._step = start.step
        self._claim_size = ClaimSize()
        self._request = fetch_pb2.FetchRequest(
            dataset_id=feed.id,
            digest=feed.digest,
            plan=encode_plan(options),
            position=fetch_pb2.Position(**asdict(start)),
            extra_tensors=extra_tensors,
            job_token=job_token,
            summarize=summarize,
            follows_more=feed.live,
        )
        if options.pad_to and options.pad_to < feed.manifest["recipe"]["seq_len"]:
            self._request.most_tokens = options.pad_to

    def request(self) -> fetch_pb2.FetchRequest:
        """Asks for what follows the last whole block."""
        self._pieces, self._more = [], False
        self._request.position.step = self._step
        if self._options.dynamic:
            ahead = self._options.prefetch
            wanted = self._claim_size.batches if ahead is None else 1 + ahead
            self._request.max_batches = min(wanted, MOST_CLAIMS)
            self._claim_size.asked(time.monotonic())
        return self._request

    def receive(self, received: Received) -> Block | None:
        """The block that this message completes, if any."""
        message = received.response
        if message.job_token:
            self._request.job_token = message.job_token
            self._on_job_token(message.job_token)
        if message.HasField("summary"):
            self._request.summarize = False
            self.summary = message.summary
        if message.more:
            self._more = True
            self._retrier.succeeded()
        if message.model_json:
            self.model = json.loads(message.model_json)
        if received.tensors:
            self._pieces.append(received)
        if message.continues or not self._pieces:
            return None
        block, self._pieces = decode_block(self._pieces), []
        self._step += self._options.batches(block.rows)
        self._claim_size.answered(time.monotonic())
        self._restores = 0
        self._retrier.succeeded()
        return block

    def ended(self) -> bool:
        """The call has ended without an error. Returns whether the same replica gets another."""
        if self._options.dynamic:
            received = self._step - self._request.position.step
            self.done = received < self._request.max_batches and not self._more
            self._claim_size.ended(time.monotonic(), received)
            # Replicas with ledgers of their own would each hand out every row. Only the job's
            # token, shown to a second one, brings that to light.
            return not (self.done or self._retrier.cross_check())
        if self.feed.live:
            self.done = not self._more
            return self._more
        rows = self._options.share_rows(self.feed.num_rows - self._request.position.row_offset)
        if self._step < (expected := self._options.batches(rows)):
            raise CalibfeedError(
                f"The server ended the share after {self._step} of its "
                f"{counted(expected, 'batch', 'batches')}. "
                "Check that client and server are of one version."
            )
        self.done = True
        return False

    def failed(self, error: grpc.RpcError) -> float | None:
        """Seconds to wait before asking again; None if the table should be restored first."""
        try:
            return self._retrier.failed(error, patient=self._options.dynamic)
        except NotFound:
            self._restores += 1
            if self._restores > _MOST_RESTORES:
                raise
            return None
