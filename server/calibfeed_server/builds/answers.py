"""The answer to a Prepare, and the notes from which a new server gives the same one again.

Resolving a request takes several passes over its files. For a large folder, a program with an
embedded server would pay for them on every run.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass

from calibfeed_server.builds import version_1
from calibfeed_server.builds.build import Ready
from calibfeed_server.builds.identity import ResolvedRecipe, ResolvedTokenizer
from calibfeed_server.builds.renaming import json_as_named_by
from calibfeed_server.runtime.libraries import source_digest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import manifest as manifests
from calibfeed_server.store.local.cache import Cache


@dataclass(frozen=True)
class Answer:
    """What a caller of Prepare is told of its table."""

    ready: Ready
    manifest_json: str  # In the caller's names.
    notes: list[str]
    earlier_id: str = ""  # The id under version 1 of the pipeline, for a caller that prefers it.


def answer_to(resolved: ResolvedRecipe, ready: Ready) -> Answer:
    """A manifest may list very many files, so call this in a thread."""
    manifest, earlier_id = ready.entry.manifest, ""
    if resolved.prefers_version_1:
        earlier_id = version_1.dataset_id(resolved, manifest["identity"]["tokenizer"])
    return Answer(ready, json_as_named_by(resolved, manifest), resolved.notes, earlier_id)


@dataclass(frozen=True)
class _Note:
    id: str
    manifest_digest: str  # Of the JSON that the caller got.
    notes: list[str]
    tokenizer: list[str | None]


class AnswerMemo:
    """Answers by their requests, whose sources must all be files that are named by digests."""

    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._cache = cache
        # A server with other limits, or other code, may have to refuse what this one has answered.
        self._limits = {name: one for name, one in vars(settings).items() if isinstance(one, int)}

    def remember(self, request: bytes, resolved: ResolvedRecipe, answer: Answer) -> None:
        digest = hashlib.sha256(answer.manifest_json.encode()).hexdigest()
        note = _Note(answer.ready.entry.id, digest, answer.notes, _facts(resolved.tokenizer))
        self._cache.memo.put(self._key(request), asdict(note))

    async def recall(
        self, request: bytes, tokenizer: Callable[[], Awaitable[ResolvedTokenizer]]
    ) -> Answer | None:
        """The earlier answer, if its table is intact and the `tokenizer` has not moved since.

        The answer's manifest is the stored one. So there is none for a caller whose files have
        other names than those that the table was built from.
        """
        if not (found := await self._cache.in_thread(self._look_up, request)):
            return None
        note, manifest_json = found
        if _facts(await tokenizer()) != note.tokenizer:
            return None
        if not (entry := await self._cache.find(note.id)):
            return None
        return Answer(Ready(entry, cache_hit=True), manifest_json, note.notes)

    def _look_up(self, request: bytes) -> tuple[_Note, str] | None:
        """The request's note and its table's manifest, if that is what the caller got before."""
        if not (remembered := self._cache.memo.get(self._key(request))):
            return None
        note = _Note(**remembered.value)
        try:
            stored = manifests.read_json(self._cache.tables.folder(note.id))
        except FileNotFoundError:
            return None
        same = hashlib.sha256(stored).hexdigest() == note.manifest_digest
        return (note, stored.decode()) if same else None

    def _key(self, request: bytes) -> list[object]:
        return ["answer", hashlib.sha256(request).hexdigest(), self._limits, source_digest()]


def _facts(tokenizer: ResolvedTokenizer) -> list[str | None]:
    """All that an answer takes from a tokenizer's resolution."""
    return [tokenizer.key, tokenizer.revision, tokenizer.note]
