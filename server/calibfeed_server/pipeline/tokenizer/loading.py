"""Loads a tokenizer from the Hub or a folder, and explains why one cannot be loaded."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import (
    CalibfeedError,
    InvalidRequest,
    NotFound,
    Unauthorized,
    Unavailable,
)
from calibfeed.contract.wire import loaded_tokenizers
from calibfeed_server.pipeline.tokenizer import guards, wordless
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.processor_loading import called_once, load_processor
from calibfeed_server.pipeline.tokenizer.reference import check_spaces, load_reference, upgrade_hint
from calibfeed_server.runtime import hidden_torch
from calibfeed_server.runtime.settings import Settings

_HUB_SECONDS = 10


def load_tokenizer(
    where: str, *, revision: str | None, trust_remote_code: bool, settings: Settings
) -> Tokenizer:
    """Loads a Hub id, or a folder by its absolute path. The folder is not needed afterwards."""
    from transformers.utils import cached_file

    if trust_remote_code:
        guards.check_may_run_code(where, settings)
    if not os.path.isabs(where) and os.path.exists(where):
        raise InvalidRequest(
            f"The Hub id {where!r} is also a path in the server's working folder, which "
            "transformers would read instead. Start the server in another folder."
        )

    @functools.cache
    def find(name: str) -> str | None:
        path = cached_file(where, name, _raise_exceptions_for_missing_entries=False, **place)
        return path and str(path)

    @functools.cache
    def read_config(name: str) -> dict[str, Any]:
        return guards.read_config(find(name))

    try:
        offline = os.path.isabs(where) or not _hub_answers(where, revision)
        place: dict[str, Any] = {"local_files_only": offline, "revision": revision or "main"}
        configs = {name: read_config(name) for name in guards.CONFIG_FILES}
        if trust_remote_code:
            guards.check_borrowed_code(configs, settings)
        options = {**place, "trust_remote_code": trust_remote_code}
        note = loaded_tokenizers.read_note(Path(where)) if os.path.isabs(where) else None
        if wordless.is_wordless(configs, find):
            alone = wordless.Wordless(where, options, read_config, settings)
            return Tokenizer(alone.tokenizer, settings, called_once(alone))
        reference = load_reference(where, guards.safe_overrides(configs) | options, configs, note)
        processor = load_processor(where, options, reference, read_config, settings)
        tokenizer = Tokenizer(reference, settings, processor)
        tokenizer.for_seq2seq |= configs["config.json"].get("is_encoder_decoder") is True
        if tokenizer.reference is not reference:  # A processor's own code has loaded another.
            check_spaces(tokenizer.reference)
        if note:
            loaded_tokenizers.check_probes(tokenizer.reference, note)
        return tokenizer
    except (CalibfeedError, MemoryError):
        raise
    except Exception as error:  # transformers raises every kind for files that it cannot read.
        raise _explained(error, where) from error


def _hub_answers(repository: str, revision: str | None) -> bool:
    """Whether the Hub can be reached. If not, transformers would retry each file for 30 s."""
    from huggingface_hub import get_session, hf_hub_url

    address = hf_hub_url(repository, guards.CONFIG_FILES[0], revision=revision)
    for _ in range(2):
        # The kinds of error are those of whichever HTTP library huggingface_hub uses.
        with contextlib.suppress(Exception):
            get_session().head(address, timeout=_HUB_SECONDS, follow_redirects=False)
            return True
    return False


def _explained(error: Exception, where: str) -> CalibfeedError:
    local = os.path.isabs(where)
    subject = "The tokenizer's folder" if local else f"The tokenizer {where!r}"
    detail = " ".join(str(error).replace(where, "the folder" if local else where).split())[:400]
    causes = " ".join(type(cause).__name__ for cause in _causes(error))
    if "trust_remote_code" in str(error):
        return InvalidRequest(
            f"{subject} needs its own code to load. If you trust it, pass trust_remote_code=True."
        )
    # Code that imports torch only where it is installed fails later, on the missing name.
    for cause in (each for each in _causes(error) if isinstance(each, ImportError | NameError)):
        if absent := hidden_torch.missing_for(cause):
            return InvalidRequest(
                f"{subject} needs {' and '.join(absent)} on the server. Install that there."
            )
    if "GatedRepo" in causes:
        return Unauthorized(f"{subject} is gated. Accept its terms and give the server HF_TOKEN.")
    if _was_forbidden(error):
        return Unauthorized(
            f"The Hub refuses the tokenizer {where!r} (HTTP 403). Check that HF_TOKEN, where the "
            "calibfeed server runs, may read it, and that no proxy blocks the Hub."
        )
    if re.search("RepositoryNotFound|RevisionNotFound|HFValidation", causes):
        return NotFound(f"{subject} was not found on the Hub. Check the name, or pass a folder.")
    if not local and re.search("LocalEntryNotFound|Connect|Timeout|OfflineMode|HfHubHTTP", causes):
        return Unavailable(f"{subject} could not be downloaded. Retry, or pass a folder: {detail}")
    return InvalidRequest(
        f"{subject} cannot be loaded by transformers: {detail.rstrip('.')}. Check that it has the "
        f"files that save_pretrained writes.{upgrade_hint()}"
    )


def _was_forbidden(error: Exception) -> bool:
    """Whether the Hub answered 403. Its client reports that as a failure to connect."""
    responses: list[Any] = [getattr(cause, "response", None) for cause in _causes(error)]
    # A download host has other paths, and its refusal says nothing of the token.
    return any(
        getattr(response, "status_code", None) == 403 and "/resolve/" in str(response.url)
        for response in responses
    )


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []
