"""Web addresses: which may be fetched, and how to show one without its secrets."""

import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from calibfeed.errors import InvalidRequest

_PORTS = {"http": 80, "https": 443}


def redact(address: str) -> str:
    """Without user, password, query and fragment. Takes any string, well formed or not."""
    scheme, mark, rest = address.partition("://")
    if not mark or scheme in ("data", "hf", "preset"):
        # It may be a URL that lacks its scheme, but a lone '?' belongs to a glob.
        return re.sub(r"^[^/:@]*:[^/@]*@|\?[^/?]*=.*", "", address, flags=re.DOTALL)
    rest = re.split(r"[?#]", rest, maxsplit=1)[0] if _has_plain_host(rest) else _after_user(rest)
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def _has_plain_host(rest: str) -> bool:
    return bool(re.match(r"([^/?#]*@)?([\w.-]*|\[[^\]]*\])(:\d*)?($|[/?#])", rest))


def _after_user(rest: str) -> str:
    """A password with an unescaped '/', '?' or '#' runs on to the last '@'."""
    return re.split(r"[?#]", rest.rpartition("@")[2], maxsplit=1)[0]


def origin(url: str) -> tuple[str, str, int]:
    """Scheme, host and port. Refuses what two parsers could read differently."""
    try:
        parts = urlsplit(url)
        odd = re.search(r"[\x00-\x1f\x7f\\]", url) or not url.lower().startswith(parts.scheme)
        if parts.scheme in _PORTS and parts.hostname and not odd:
            port = _PORTS[parts.scheme] if parts.port is None else parts.port
            return parts.scheme, parts.hostname, port
    except ValueError:
        pass
    raise InvalidRequest(f"{redact(url)!r:.200} is not a valid http or https address.")


def is_under(url: str, prefixes: Iterable[str]) -> bool:
    """Whether `url` has the origin of a prefix, and a path that stays inside the prefix's."""
    where = origin(url)
    path = urlsplit(url).path
    if _climbs(path):
        return False
    for prefix in prefixes:
        folder = urlsplit(prefix).path.rstrip("/")
        if origin(prefix) == where and (path == folder or path.startswith(folder + "/")):
            return True
    return False


def _climbs(path: str) -> bool:
    """Servers differ in how often they decode, and in whether '..;x' or '..\\' is a parent."""
    while (decoded := unquote(path)) != path:
        path = decoded
    return any(part.strip() == ".." for part in re.split(r"[/\\;\0]", path))
