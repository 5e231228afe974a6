"""The answer to a Prepare, and the memo from which a new server gives the same one again.

Resolving a request takes several passes over its files. For a large folder, a program with an
embedded server would pay for them on every run.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass

from calibfeed_server.builds import version_1
from calibfeed_server.builds.build import BuildTools, Ready
from calibfeed_server.builds.identity import ResolvedRecipe, ResolvedTokenizer
from calibfeed_server.builds.renaming import json_as_named_by
from calibfeed_server.runtime.libraries import library_version, source_digest
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.store import manifest as manifests


@dataclass(frozen=True)
class Answer:
    """What a caller of Prepare is told of its table."""

    ready: Ready
    manifest_json: str  # In the caller's names.
    notes: list[str]
    earlier_id: str = ""  # The id under version 1 of the pipeline, for a caller that prefers it.


def answer_to(resolved: ResolvedRecipe, ready: Ready) -> Answer:
    """Describes a table in the caller's names. That takes long for many files, so use a thread."""
    manifest, earlier_id = ready.entry.manifest, ""
    if resolved.prefers_version_1:
        earlier_id = version_1.dataset_id(resolved, manifest["identity"]["tokenizer"])
    return Answer(ready, json_as_named_by(resolved, manifest), resolved.notes, earlier_id)


@dataclass(frozen=True)
class _StoredAnswer:
    """An answer as the memo holds it. It outlives its table, so it holds no file's name."""

    id: str
    manifest_digest: str  # Of the JSON that the caller got.
    tokenizer_key: str
    tokenizer_revision: str | None


class AnswerMemo:
    """Remembers which table answered a request. All its sources must be the caller's own files."""

    def __init__(self, settings: Settings, tools: BuildTools) -> None:
        self._tools, self._cache = tools, tools.cache
        # A server with other limits, or other code, may have to refuse what this one has answered.
        self._limits = {name: one for name, one in vars(settings).items() if isinstance(one, int)}

    def remember(self, request: bytes, resolved: ResolvedRecipe, answer: Answer) -> None:
        """Writes an answer to the memo, unless this resolved recipe has already done so."""
        if resolved.kept.get("remembered") is not answer.manifest_json:
            resolved.kept["remembered"] = answer.manifest_json
            digest = hashlib.sha256(answer.manifest_json.encode()).hexdigest()
            tokenizer = resolved.tokenizer
            known = _StoredAnswer(answer.ready.entry.id, digest, tokenizer.key, tokenizer.revision)
            self._cache.memo.put(self._key(request), asdict(known))

    async def recall(
        self, request: bytes, resolve_tokenizer: Callable[[], Awaitable[ResolvedTokenizer]]
    ) -> Answer | None:
        """The remembered answer, if its table is intact and the tokenizer has not moved since.

        The answer's manifest is the stored one. So there is none for a caller whose files have
        other names than those that the table was built from.
        """
        if not (known := await self._cache.in_thread(self._look_up, request)):
            return None
        tokenizer = await resolve_tokenizer()
        if (tokenizer.key, tokenizer.revision) != (
            known.tokenizer_key,
            known.tokenizer_revision,
        ):
            return None
        entry = await self._cache.find(known.id)
        fingerprint = await self._tools.fingerprint(tokenizer.key)
        if not entry or entry.manifest["identity"]["tokenizer"] != fingerprint:
            return None
        # This comes last, so that it also shows that the table found is not a later one of that id.
        if not (manifest_json := await self._cache.in_thread(self._same_manifest, known)):
            return None
        notes = [*entry.manifest.get("notes", ()), *filter(None, [tokenizer.note])]
        return Answer(Ready(entry, cache_hit=True), manifest_json, notes)

    def _look_up(self, request: bytes) -> _StoredAnswer | None:
        remembered = self._cache.memo.get(self._key(request))
        return _StoredAnswer(**remembered.value) if remembered else None

    def _same_manifest(self, known: _StoredAnswer) -> str | None:
        """The table's stored manifest, if that is the very JSON that the caller got before."""
        try:
            stored = manifests.read_json(self._cache.tables.folder(known.id))
        except FileNotFoundError:
            return None
        same = hashlib.sha256(stored).hexdigest() == known.manifest_digest
        return stored.decode() if same else None

    def _key(self, request: bytes) -> list[object]:
        code = library_version("calibfeed"), source_digest()
        return ["answer", hashlib.sha256(request).hexdigest(), self._limits, code]
