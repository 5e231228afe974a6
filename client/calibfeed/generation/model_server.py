"""Asks an OpenAI-compatible server for answers, several at a time. Only this module has the key."""

import concurrent.futures
import contextlib
import itertools
import os
import re
from collections.abc import Generator, Iterable
from typing import Any
from urllib.parse import urlsplit

import openai
from anyio.from_thread import start_blocking_portal

from calibfeed.contract import errors
from calibfeed.contract.options import string
from calibfeed.generation.chat_api import Answer, NoAnswer, read_answer, request_fields
from calibfeed.generation.options import Asking, Sampling
from calibfeed.generation.prompts import Prompt

# The openai package demands a key, and a server that has none ignores this one.
_NO_KEY = "EMPTY"
_TRIAL = {"messages": [{"role": "user", "content": "Say OK."}]}
# With these statuses, a server that has answered before objects to the one prompt.
_REFUSALS = (400, 413, 422)
_QUOTED_CHARACTERS = 300
_FAILURES = (openai.OpenAIError, NoAnswer, ValueError)  # The last is for JSON that is not valid.


class ModelServer:
    """One model on one server. Retries and time limits are those of the `openai` package."""

    def __init__(
        self, url: str, model: str, api_key: str | None, sampling: Sampling, asking: Asking
    ) -> None:
        self._url, self._shown_url = _checked_url(url)
        self._key = _checked_key(api_key)
        self._fields = {"model": string("model", model), **sampling.fields}
        self._asking = asking
        self._has_answered = False

    def answers(
        self, prompts: Iterable[Prompt], template_kwargs: dict[str, Any]
    ) -> Generator[tuple[Prompt, Answer | str], None, None]:
        """Yields each prompt with its answer, or with why it has none, as they come.

        A new prompt is sent only when the caller has dealt with an earlier one, so a kill loses at
        most `concurrency` answers. It raises for a fault that all prompts would meet.
        """
        asking, unsent = self._asking, iter(prompts)
        limits: dict[str, Any] = {
            "timeout": asking.request_timeout,
            "max_retries": asking.max_retries,
        }
        limits = {name: value for name, value in limits.items() if value is not None}
        client = openai.AsyncOpenAI(base_url=self._url, api_key=self._key or _NO_KEY, **limits)
        under_way: dict[concurrent.futures.Future[Answer | str], Prompt] = {}
        # The requests run on an event loop in another thread. So they can be cancelled, and the
        # caller may have a loop of its own.
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
            try:
                while True:
                    for prompt in itertools.islice(unsent, asking.concurrency - len(under_way)):
                        body = self._body(prompt, template_kwargs)
                        under_way[portal.start_task_soon(self._answer, client, body)] = prompt
                    if not under_way:
                        return
                    done, _ = concurrent.futures.wait(under_way, return_when="FIRST_COMPLETED")
                    # The oldest comes first, but answers are handed over before a fault is raised.
                    ready = (future for future in under_way if future in done)
                    future = min(ready, key=lambda future: future.exception() is not None)
                    yield under_way.pop(future), future.result()
            finally:
                for future in under_way:
                    future.cancel()

    def _body(self, prompt: Prompt, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        body = request_fields(prompt.record, template_kwargs) | self._fields
        if isinstance(body.get("seed"), int):  # With one seed, equal prompts get equal answers.
            body["seed"] += prompt.repeats
        return body

    async def _answer(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Answer | str:
        """The answer, or why there is none. A trial prompt tells whose fault a failure is."""
        try:
            return await self._ask(client, body)
        except _FAILURES as error:
            reason, refused = self._reason(error), _status(error) in _REFUSALS
        if refused and self._has_answered:
            return reason
        try:
            await self._ask(client, _TRIAL | self._fields)
        except _FAILURES as error:
            fault = self._fault(error)
        else:
            return reason
        raise fault  # Out here, so that it has no link to the request and its key.

    async def _ask(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Answer:
        # As plain JSON both ways: servers add fields, and a template prints keys in their order.
        answer = read_answer(await client.post("/chat/completions", body=body, cast_to=object))
        self._has_answered = True
        return answer

    def _reason(self, error: Exception) -> str:
        words = str(error)
        if isinstance(error, openai.APIStatusError):
            words = f"status {error.status_code}: {error.response.text}"
        elif isinstance(error, openai.APIConnectionError):
            words += f" {error.__cause__ or ''}"
        if self._key:  # Some servers quote a key that they refuse.
            words = words.replace(self._key, "[the key]")
        return " ".join(words.split())[:_QUOTED_CHARACTERS].rstrip(".")

    def _fault(self, error: Exception) -> errors.CalibfeedError:
        """The error for a server that fails the trial prompt."""
        status = _status(error)
        kind: type[errors.CalibfeedError] = errors.InvalidRequest
        remedy = "Check url=, which usually ends in /v1, model= and the sampling options"
        if status in (401, 403):
            kind, remedy = errors.Unauthorized, "Pass its key as api_key=, or set OPENAI_API_KEY"
        elif status in (404, 405):
            kind, remedy = errors.NotFound, "Check url=, which usually ends in /v1, and model="
        elif status in (408, 429) or isinstance(error, openai.APITimeoutError):
            kind, remedy = errors.Unavailable, "Run this again with a lower concurrency="
        elif status >= 500 or isinstance(error, openai.APIConnectionError):
            kind, remedy = errors.Unavailable, "Check url= and that server, and run this again"
        return kind(
            f"{self._shown_url} gives no answers of {self._fields['model']!r}, even to a trial "
            f"prompt ({self._reason(error)}). {remedy}. Answers that came earlier are kept."
        )


def _status(error: Exception) -> int:
    return error.status_code if isinstance(error, openai.APIStatusError) else 0


def _checked_url(given: Any) -> tuple[str, str]:
    """The API's base, and how messages show it: without a password or a query."""
    url = string("url", given).strip().rstrip("/").removesuffix("/chat/completions")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise errors.InvalidRequest("url must be the base of the API, like http://127.0.0.1:8000/v1.")


def _checked_key(given: object) -> str:
    key = os.environ.get("OPENAI_API_KEY", "") if given is None else given
    if not isinstance(key, str) or not re.fullmatch(r"[ -~]*", key.strip()):
        raise errors.InvalidRequest(
            "api_key, or else OPENAI_API_KEY, must be a string of printable ASCII characters."
        )
    return key.strip()  # A key that was read from a file often ends in a newline.
