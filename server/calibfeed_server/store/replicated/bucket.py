"""Objects under one prefix of an S3 bucket. Calls block, fail promptly, and raise typed errors."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from calibfeed.contract.errors import (
    CalibfeedError,
    InvalidRequest,
    NotFound,
    Unauthorized,
    Unavailable,
)
from calibfeed_server.runtime.failures import require
from calibfeed_server.store.replicated import aws

T = TypeVar("T")

# How long S3 may take to answer a request that has next to no body.
ANSWER_SECONDS = 20.0
_SMALL_BYTES = 64 * 1024

_CLIENT = {"connect_timeout": timedelta(seconds=3), "timeout": timedelta(hours=1)}
# S3's least size of a part, and its greatest number of them.
_PART_BYTES, _MOST_PARTS = 5 * 1024**2, 10_000
# How obstore reports S3's two answers to a request for the wrong region.
_WRONG_REGION = re.compile("redirect without LOCATION|400 Bad Request")


class NoBucket(Unavailable):
    pass


@dataclass(frozen=True)
class Stored:
    key: str
    size: int
    modified: float
    etag: str


class Bucket:
    def __init__(self, url: str, failed: Callable[[Unavailable], None] = lambda _: None) -> None:
        """`failed` hears of each call that could not reach the bucket."""
        match = re.fullmatch(r"s3://([a-z0-9][a-z0-9.-]*)((?:/[^/]+)*)/?", url)
        if not match:
            raise InvalidRequest("An S3 address is s3://BUCKET or s3://BUCKET/PREFIX.")
        require("obstore", "cluster", "S3")
        self.url = url.rstrip("/")
        self._name, self._prefix = match[1], match[2][1:] or None
        self._failed = failed
        self._account = aws.account()
        self._connect()

    def _connect(self) -> None:
        """Makes two clients. The uploader has no read time-out, as that runs while it sends."""
        from obstore.store import S3Store

        options: Any = self._account.store_options(self._name) | {"prefix": self._prefix}
        client: Any = _CLIENT | {"allow_http": self._account.endpoint.startswith("http://")}

        def store(client: Any, retry_seconds: float) -> Any:
            retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=retry_seconds)}
            return S3Store(
                self._name,
                client_options=client,
                retry_config=retries,
                **options,
            )

        try:
            self._store = store(client | {"read_timeout": timedelta(seconds=ANSWER_SECONDS)}, 5)
            self._uploader = store(client, 300)
        except ValueError:
            raise InvalidRequest(f"{self.url!r:.200} is not a valid S3 address.") from None
        self._region = options["region"]

    def list(self, prefix: str = "") -> list[Stored]:
        """All objects in the folder `prefix`, at any depth."""
        found = self._call(prefix, lambda: self._store.list(prefix or None).collect())
        return [_stored(meta) for meta in found]

    def head(self, key: str) -> Stored | None:
        with contextlib.suppress(NotFound):
            return _stored(self._call(key, lambda: self._store.head(key)))
        return None

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(NotFound):
            return bytes(self._call(key, lambda: self._store.get(key).bytes()))
        return None

    def read_with_etag(self, key: str) -> tuple[bytes, str] | tuple[None, None]:
        def request() -> tuple[bytes, str]:
            response = self._store.get(key)
            etag = response.meta["e_tag"] or ""
            return bytes(response.bytes()), etag

        with contextlib.suppress(NotFound):
            return self._call(key, request)
        return None, None

    def write_if(self, key: str, content: bytes, etag: str | None) -> bool:
        """Writes an object only if it has this `etag`, or with None only if it is not there."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        def request() -> bool:
            with contextlib.suppress(AlreadyExistsError, PreconditionError):
                self._store.put(key, content, mode="create" if etag is None else {"e_tag": etag})
                return True
            return False

        return self._call(key, request)

    def pieces(self, key: str, **options: Any) -> Iterator[bytes]:
        """Streams an object, or raises NotFound. `options` are obstore's, such as `range`."""
        response = self._call(key, lambda: self._store.get(key, options=options))
        with self._reaching(key):
            yield from map(bytes, response.stream(1 << 20))

    def write(self, key: str, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        if size <= _SMALL_BYTES:
            self._call(key, lambda: self._store.put(key, content))
        else:
            self._call(key, lambda: asyncio.run(self._upload(key, content, size)))

    async def _upload(self, key: str, content: bytes | Path, size: int) -> None:
        """Sends an object however slowly, for as long as the store answers other requests."""
        part = max(_PART_BYTES, size // _MOST_PARTS + 1)
        upload = asyncio.ensure_future(self._uploader.put_async(key, content, chunk_size=part))
        try:
            while not (await asyncio.wait([upload], timeout=ANSWER_SECONDS / 4))[0]:
                with contextlib.suppress(FileNotFoundError):
                    await self._store.head_async(key)
            upload.result()
        finally:
            upload.cancel()

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with contextlib.suppress(NotFound):
                self._call(key, lambda: self._store.delete(key))  # noqa: B023  # Called at once.

    def _call(self, key: str, request: Callable[[], T]) -> T:
        """Makes a request, and makes it again in the bucket's region if that is another."""
        region = self._region
        with self._reaching(key):
            try:
                return request()
            except Exception as error:
                suspect = _WRONG_REGION.search(str(error))
                if not suspect or self._account.find_region(self._name) == region:
                    raise
            self._connect()
            return request()

    @contextlib.contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except (exceptions.InvalidPathError, ValueError):
            raise InvalidRequest(f"{key!r:.200} is not a valid name in {self.url}.") from None
        except exceptions.PreconditionError:
            raise InvalidRequest(f"{self.url}/{key:.200} has changed. Try again.") from None
        except (exceptions.BaseError, OSError) as error:
            raise self._explained(error, key) from None

    def _explained(self, error: Exception, key: str) -> CalibfeedError:
        """Types an error of obstore's by its text, since all failed listings have one type."""
        text = str(error)
        if "NoSuchBucket" in text:
            return NoBucket(f"The bucket of {self.url} does not exist.")
        if "403 Forbidden" in text or "401 Unauthorized" in text:
            return Unauthorized(
                f"The server's AWS keys do not open {self.url}. Reading needs s3:ListBucket and "
                "s3:GetObject; a --store also s3:PutObject, s3:DeleteObject and "
                "s3:AbortMultipartUpload."
            )
        if isinstance(error, FileNotFoundError):
            return NotFound(f"There is no {self.url}/{key:.200}.")
        if aws.NO_KEYS in text:
            text = f"{aws.NO_KEYS}. Set AWS_PROFILE or AWS_ACCESS_KEY_ID there; its log says more."
        failure = Unavailable(f"The server cannot reach {self.url}: {text.splitlines()[0]:.400}")
        self._failed(failure)
        return failure


def _stored(meta: Any) -> Stored:
    modified = meta["last_modified"].timestamp()
    return Stored(meta["path"], meta["size"], modified, meta["e_tag"] or "")
