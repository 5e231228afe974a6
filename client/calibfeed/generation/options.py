"""The options of `generate`: how the model samples, and how it is asked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.options import (
    changed_options,
    check_options,
    flag,
    json_object,
    one_or_more,
    option,
    positive,
    whole,
)

# The options of a recipe that shape the answers' rows. Each defaults to that of the prompts.
ROW_OPTIONS = ("seq_len", "chat_template", "template_kwargs", "loss_mask", "trust_remote_code")
# The key of a request, and of a record, that holds the template's variables.
TEMPLATE_KWARGS = "chat_template_kwargs"

_OWN_FIELDS = ("model", "messages", "stream", "n")


def _temperature(name: str, value: Any) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not 0 <= value < math.inf:
        raise InvalidRequest(f"{name} must be a number of at least 0, not {value!r:.80}.")
    return float(value)


def _stops(name: str, value: Any) -> list[str]:
    given = one_or_more(name, value)
    return [given] if isinstance(given, str) else list(given)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What decides the answers, beside the model. One that is left out is the server's choice."""

    temperature: float | None = option(None, _temperature, "0 takes the likeliest token.")
    top_p: float | None = option(None, positive(1), "Sample from this share of the probability.")
    max_tokens: int | None = option(None, whole(1), "The longest answer, with its reasoning.")
    seed: int | None = option(None, whole(0), "The seed of the model's sampling.")
    stop: str | Sequence[str] | None = option(None, _stops, "An answer ends at this text.")
    extra_body: dict[str, Any] | None = option(None, json_object, "More fields of each request.")

    def __post_init__(self) -> None:
        check_options(self)
        for name in self.extra_body or ():
            if name in _OWN_FIELDS:
                raise InvalidRequest(
                    f"extra_body cannot set {name!r}: generate asks its model for one whole answer "
                    "to each prompt."
                )
            if name in changed_options(self):
                raise InvalidRequest(f"{name} is given twice. Take it out of extra_body.")

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of each request. The template's variables go with the prompt instead."""
        fields = changed_options(self)
        fields |= fields.pop("extra_body", {})
        fields.pop(TEMPLATE_KWARGS, None)
        return fields

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """The template's variables in `extra_body`, where users of vLLM put them."""
        given = (self.extra_body or {}).get(TEMPLATE_KWARGS, {})
        return json_object(f"{TEMPLATE_KWARGS} in extra_body", given) or {}


@dataclass(frozen=True, kw_only=True)
class Asking:
    """How a run goes. These may differ when it is run again."""

    concurrency: int = option(16, whole(1), "The most requests under way at once.")
    request_timeout: float | None = option(None, positive(), "Seconds to wait for one answer.")
    max_retries: int | None = option(None, whole(0), "Times to repeat a request that may work.")
    allow_fewer: bool = option(False, flag, "Seal the table although some prompts have no answer.")

    def __post_init__(self) -> None:
        check_options(self)
