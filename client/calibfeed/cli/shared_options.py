"""The options that every command which talks to a server has."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from calibfeed.client import Client
from calibfeed.transport.tls import Tls

Command = Callable[..., Any]


def parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A flag's type that keeps the message of a ValueError, which older click would drop."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def parse_tags(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> Any:
    """A callback that turns words like KEY=VALUE into a dict."""
    if bare := [word for word in given if "=" not in word]:
        raise click.BadParameter(f"{bare[0]!r} is not KEY=VALUE, as in owner=ops.")
    return dict(word.split("=", 1) for word in given)


def _option(flag: str, metavar: str, text: str, **more: Any) -> click.Option:
    variable = "CALIBFEED_" + flag[2:].upper().replace("-", "_")
    return click.Option([flag], metavar=metavar, help=f"{text} [env var: {variable}]", **more)


_SHARED = (
    click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
    _option("--server", "ADDRESS", "HOST:PORT[,HOST:PORT...] or unix:PATH. Default: embedded."),
    _option("--auth-token", "TOKEN", "The bearer token."),
    click.Option(["--tls/--no-tls"], default=None, help="Use TLS. [env var: CALIBFEED_TLS]"),
    _option("--tls-ca", "FILE", "Use TLS, and trust this CA."),
    _option("--tls-client-cert", "FILE", "The certificate for mutual TLS."),
    _option("--tls-client-key", "FILE", "Its private key."),
    _option("--timeout", "SECONDS", "How long to wait for a server.", type=float),
)


def client_command(function: Command, cls: type[click.Command] = click.Command) -> click.Command:
    """Makes a command that talks to a server. The function gets `client` and `as_json`."""

    @click.command(cls=cls)
    @functools.wraps(function)
    def command(
        server: str | None, auth_token: str | None, timeout: float | None, **rest: Any
    ) -> None:
        with Client(server, auth_token=auth_token, tls=_tls(rest), timeout=timeout) as client:
            function(client=client, **rest)

    command.params.extend(_SHARED)
    return command


def _tls(options: dict[str, Any]) -> bool | Tls | None:
    switch: bool | None = options.pop("tls")
    given = {name: options.pop(name) for name in ("tls_ca", "tls_client_cert", "tls_client_key")}
    if not any(given.values()):
        return switch
    if switch is False:
        raise click.UsageError("--no-tls cannot go with a CA or a certificate.")
    ca, cert, key = (
        path or os.environ.get(f"CALIBFEED_{name.upper()}") or None for name, path in given.items()
    )
    return Tls(ca, cert=cert, key=key)
