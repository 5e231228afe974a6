"""The server's command line, made from the fields of `Settings`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from calibfeed.contract.errors import InvalidRequest
from calibfeed.contract.sizes import parse_size
from calibfeed_server.runtime.addresses import origin
from calibfeed_server.runtime.settings import GIB, MIB, Settings

# The caller's environment may hold these for another server, or as a client's.
_NOT_INHERITED_WHEN_EMBEDDED = (
    "auth_token",
    "admin_token",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "metrics_listen",
    "ledger",
    "ledger_password",
)


def _address(text: str) -> str:
    match = re.fullmatch(r"unix:.+|(?:[^:]+|\[.+\]):(\d{1,5})", text)
    if not match or int(match[1] or 0) > 65535:
        raise click.BadParameter(f"{text!r} is neither HOST:PORT nor unix:PATH.")
    return text


def _port(text: str) -> str:
    if _address(text).startswith("unix:"):
        raise click.BadParameter(f"{text!r} is not HOST:PORT.")
    return text


def _ray_address(text: str) -> str:
    # Ray would also take "local", and start a cluster of its own.
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[\w:.%]+\]):\d{1,5}", text):
        raise click.BadParameter(f"{text!r} is none of ray://HOST:PORT, HOST:PORT and auto.")
    return text


def _secret(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise click.BadParameter("it must be printable ASCII without spaces, and not empty.")
    return text


def _seconds(text: str) -> float:
    if not 0 <= float(text) < 1e9:
        raise ValueError(f"{text} is not a number of seconds from 0 up.")
    return float(text)


def _period(text: str) -> float:
    if not _seconds(text):
        raise ValueError("it must be above 0.")
    return float(text)


_KINDS: dict[str, dict[str, Any]] = {
    "address": {"type": _address, "metavar": "ADDRESS"},
    "bytes": {"type": lambda text: parse_size(str(text)), "metavar": "SIZE"},
    "count": {"type": click.IntRange(min=1), "metavar": "N"},
    "file": {"type": click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)},
    "flag": {"is_flag": True},
    "folder": {"type": click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)},
    "internal": {"is_flag": True, "hidden": True, "envvar": None},
    "list": {"multiple": True},
    "path": {"type": lambda text: Path(text).expanduser().resolve(), "metavar": "PATH"},
    "period": {"type": _period, "metavar": "SECONDS"},
    "port": {"type": _port, "metavar": "ADDRESS"},
    "ray": {"type": _ray_address, "metavar": "ADDRESS"},
    "seconds": {"type": _seconds, "metavar": "SECONDS"},
    "secret": {"type": _secret, "metavar": "SECRET"},
    "text": {"type": str},
}


def _shown(size: int) -> str:
    return f"{size // GIB}GiB" if size % GIB == 0 else f"{size // MIB}MiB"


def options() -> list[click.Parameter]:
    return [_option(field) for field in dataclasses.fields(Settings)]


def _option(field: "dataclasses.Field[Any]") -> click.Option:
    kind, default = field.metadata["kind"], field.default
    common = {
        "envvar": f"CALIBFEED_{field.name.upper()}",
        "default": _shown(default) if kind == "bytes" else default,  # type: ignore[arg-type]
        "help": field.metadata["help"],
        "show_default": True,
        "show_envvar": True,
    }
    own = {"type": click.Choice(field.metadata["choices"])} if kind == "choice" else _KINDS[kind]
    return click.Option([f"--{field.name.replace('_', '-')}"], **(common | own))


def settings_from(context: click.Context) -> Settings:
    values = dict(context.params)
    if values["embedded"]:
        if not values["listen"].startswith("unix:"):
            raise click.UsageError("An embedded server listens only on a Unix socket.")
        for name in _NOT_INHERITED_WHEN_EMBEDDED:
            if context.get_parameter_source(name) is ParameterSource.ENVIRONMENT:
                del values[name]
    for prefix in values["allow_url"]:
        try:
            origin(prefix)
        except InvalidRequest as error:
            raise click.BadParameter(str(error), param_hint="--allow-url") from None
    return Settings(**values)
