"""Structured logs on standard error: one line an event, as text or JSON."""

import json
import logging
import traceback
from datetime import datetime, timezone
from typing import Any

from calibfeed_server.runtime.settings import Settings

_log = logging.getLogger("calibfeed_server")


def event(name: str, /, *, level: int = logging.INFO, **fields: Any) -> None:
    _log.log(level, name, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, in_full: bool) -> None:
        super().__init__()
        self._as_json, self._in_full = as_json, in_full

    def formatException(self, info: Any) -> str:
        """An exception's text, and that of its causes, may quote a record. Only `debug` has it."""
        if self._in_full:
            return super().formatException(info)
        frames = "".join(traceback.format_tb(info[2]))
        return f"Traceback (most recent call last):\n{frames}{info[0].__name__}"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc)
        head = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        if hasattr(record, "fields"):
            head["event"], fields = record.getMessage(), dict(record.fields)
        else:
            head["event"], fields = "message", {"text": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | fields, default=str)
        # JSON quoting keeps a caller's job name from forging a line or steering the terminal.
        pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return " ".join([*head.values(), *pairs])


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.log_format == "json", settings.log_level == "debug"))
    # Libraries stay at "warning": below that, HTTP clients log whole URLs, signatures included.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _log.setLevel(settings.log_level.upper())
