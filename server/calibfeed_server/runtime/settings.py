"""Every setting of the server. Each field becomes a flag and a CALIBFEED_* variable."""

import sys
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from calibfeed.contract.errors import LimitExceeded
from calibfeed_server.runtime.resources import available_cores, memory_limit

T = TypeVar("T")

MIB = 1024**2
GIB = 1024**3

_MEMORY = memory_limit() or sys.maxsize  # Two defaults follow a container's limit.


def setting(default: T, kind: str, text: str, *, choices: tuple[str, ...] = ()) -> T:
    """A field of `Settings`. `kind` tells the command line how to parse its value."""
    metadata: dict[str, Any] = {"kind": kind, "help": text, "choices": choices}
    return field(default=default, repr=kind != "secret", metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = setting("127.0.0.1:50051", "address", "HOST:PORT or unix:PATH. Port 0 picks one.")
    cache_dir: Path = setting(
        platformdirs.user_cache_path("calibfeed"),
        "path",
        "The cache folder. Servers may share one.",
    )
    cache_size: int = setting(100 * GIB, "bytes", "Tables and uploads are evicted beyond this.")
    upload_seconds: float | None = setting(
        None, "period", "An upload is removed so long after it came. By default, only for room."
    )
    embedded: bool = setting(
        False,
        "internal",
        "Serve the one process that started this server: read its files in place, trust it as the "
        "operator, and end when standard input closes.",
    )
    drain_seconds: float = setting(20.0, "seconds", "How long calls may go on after SIGTERM.")
    heartbeat_seconds: float = setting(
        15.0, "period", "The longest silence of a Prepare call, which a proxy might cut."
    )

    data_root: Path | None = setting(None, "folder", "The folder that data://NAME reads from.")
    presets: Path | None = setting(None, "file", "A YAML file of further presets.")
    modelscope_presets: bool = setting(False, "flag", "Presets read their copies on ModelScope.")
    allow_url: tuple[str, ...] = setting((), "list", "A URL prefix that sources may be read from.")
    allow_remote_code: tuple[str, ...] = setting(
        (), "list", "A Hub repository whose tokenizer code a recipe may run."
    )
    revision_seconds: float = setting(
        600.0, "seconds", "How long a resolved Hub branch or URL is used without asking again."
    )
    engine: str = setting(
        "auto",
        "choice",
        "auto: fastokens where it agrees with transformers. reference: transformers alone.",
        choices=("auto", "reference"),
    )
    workers: int = setting(
        1 if _MEMORY < 2 * GIB else 2,
        "count",
        "Small builds that run at once, each in its own process; and as many large ones.",
    )
    cores: int | None = setting(
        None, "count", "The cores that builds share. By default, all that the server may use."
    )
    checkpoint_seconds: float = setting(
        10.0,
        "seconds",
        "A build that has run this long keeps its work, for a later call to resume.",
    )
    ray_address: str | None = setting(
        None, "ray", "The Ray cluster on which large builds run: ray://HOST:10001 or HOST:6379."
    )
    ray_min_seconds: float = setting(
        20.0, "seconds", "With --ray-address: a build that takes less on this machine stays here."
    )
    ray_timeout_seconds: float = setting(
        60.0, "period", "With --ray-address: how long a cluster may take to accept a connection."
    )
    job_idle_seconds: float = setting(
        86400.0, "period", "A dynamic job is forgotten after so long without a request."
    )
    frozen_seconds: float = setting(
        10.0,
        "period",
        "A stopped worker, a stopped server's build and an unread export give way after so long.",
    )
    live_idle_seconds: float = setting(
        3600.0, "period", "Readers of a live table get an error after so long without a put."
    )

    store: str | None = setting(
        None, "text", "s3://BUCKET/PREFIX, where replicas share tables, uploads and revisions."
    )
    store_size: int = setting(1024 * GIB, "bytes", "The store is evicted beyond this.")
    ledger: str | None = setting(
        None, "secret", "redis://HOST:PORT, where replicas share claims and build leases."
    )
    ledger_password: str | None = setting(
        None, "secret", "Valkey's password, if the URL of --ledger has none."
    )
    lease_seconds: float = setting(
        10.0, "period", "With --ledger: how long after a replica's death another takes its builds."
    )

    auth_token: str | None = setting(None, "secret", "The bearer token that callers must send.")
    admin_token: str | None = setting(
        None, "secret", "If set, only it may remove, pin, gc, import, and move or remove names."
    )
    tls_cert: Path | None = setting(None, "file", "The server's certificate chain (PEM).")
    tls_key: Path | None = setting(None, "file", "The server's private key (PEM).")
    tls_client_ca: Path | None = setting(None, "file", "Require client certificates from this CA.")
    insecure: bool = setting(
        False, "flag", "Allow listening beyond loopback without a token or client certificates."
    )

    metrics_listen: str | None = setting(None, "port", "HOST:PORT for Prometheus metrics.")
    log_format: str = setting("text", "choice", "How logs are written.", choices=("text", "json"))
    log_level: str = setting(
        "info", "choice", "The least level logged.", choices=("debug", "info", "warning", "error")
    )

    max_upload_bytes: int = setting(128 * GIB, "bytes", "One uploaded or downloaded file.")
    max_decompressed_bytes: int = setting(128 * GIB, "bytes", "One file after decompression.")
    max_record_bytes: int = setting(64 * MIB, "bytes", "One record, image or clip.")
    max_nesting: int = setting(64, "count", "Depth of lists and objects in a record.")
    max_image_pixels: int = setting(64 * 1024**2, "count", "One image's width times its height.")
    max_audio_seconds: float = setting(600.0, "period", "One clip's length.")
    max_seq_len: int = setting(4 * 1024**2, "count", "A recipe's seq_len.")
    max_table_bytes: int = setting(128 * GIB, "bytes", "One table.")
    max_named_bytes: int = setting(50 * GIB, "bytes", "Named, imported, live and sealed tables.")
    max_put_bytes: int = setting(256 * MIB, "bytes", "One put, as records and as rows.")
    max_batch_size: int = setting(65536, "count", "Rows in one batch.")
    max_build_seconds: float = setting(86400.0, "period", "One build's time.")
    max_stall_seconds: float = setting(3600.0, "period", "One build's time without progress.")
    max_render_seconds: float = setting(10.0, "period", "A chat template's CPU time on one record.")
    max_build_memory: int = setting(
        min(8 * GIB, _MEMORY * 3 // 4 // MIB * MIB), "bytes", "One build's resident memory."
    )
    max_queued_builds: int = setting(256, "count", "Builds that wait for a worker.")
    max_streams: int = setting(32768, "count", "Fetch, ReadRows and Export streams open at once.")
    max_exports: int = setting(32, "count", "Exports under way at once, and as many imports.")
    max_jobs: int = setting(4096, "count", "Unfinished dynamic jobs in the ledger.")

    def without_secrets(self) -> "Settings":
        """The settings that a worker gets."""
        secret = [each.name for each in fields(self) if each.metadata["kind"] == "secret"]
        cleared: dict[str, Any] = dict.fromkeys(secret)
        return replace(self, **cleared)

    def exceeded(self, limit: str, what: str) -> LimitExceeded:
        """The error for `what` passing the setting named `limit`."""
        value = getattr(self, limit)
        shown = f"{value:g}" if isinstance(value, float) else f"{value:,}"
        return LimitExceeded(
            f"{what} passes the server's limit of {shown}. Ask for less, or raise "
            f"--{limit.replace('_', '-')} (CALIBFEED_{limit.upper()})."
        )

    @property
    def build_cores(self) -> int:
        """The cores that builds share: `cores`, or else all that this process may use."""
        return self.cores or available_cores()

    def enforce(self, limit: str, value: float, what: str) -> None:
        if value > getattr(self, limit):
            raise self.exceeded(limit, what)
