"""A small web server on loopback, with or without TLS, that records what it is asked."""

import contextlib
import re
import socket
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from harness.ports import bound_socket


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # The connection is dropped after so many bytes of the body.
    stall: bool = False  # Nothing is sent until the caller gives up.


@dataclass
class Asked:
    method: str
    path: str
    headers: dict
    query: str
    sent: int = 0


class LoopbackServer(ThreadingHTTPServer):
    """An HTTP server on a port that no earlier listener has had."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def server_bind(self):
        self.socket.close()
        self.socket = bound_socket()
        self.server_name, self.server_port = self.server_address = self.socket.getsockname()


class WebServer:
    """`pages` maps a path to bytes or a Reply. Use it in a `with` block."""

    def __init__(self, certificates=None):
        self.pages = {}
        self.asked = []
        self.ranges = True
        self._faults = []
        self._connections = set()
        self._lock = threading.Lock()
        self._server = LoopbackServer(_Handler)
        self._server.owner = self
        self._server.handle_error = lambda *_: None
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.server_cert, certificates.server_key)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if certificates else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_away()

    def go_away(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def fail(self, pattern, reply, times=1):
        """The next GET requests whose path matches get this reply."""
        self._faults += [(pattern, reply)] * times

    @property
    def faults_left(self):
        return len(self._faults)

    def bytes_sent(self, pattern=""):
        return sum(asked.sent for asked in self.asked if re.search(pattern, asked.path))

    def page(self, asked):
        return self.pages.get(asked.path, Reply(status=404))

    def answer(self, asked):
        with self._lock:
            self.asked.append(asked)
            for fault in self._faults:
                if asked.method == "GET" and re.search(fault[0], asked.path):
                    self._faults.remove(fault)
                    return fault[1]
        reply = self.page(asked)
        reply = Reply(reply) if isinstance(reply, bytes) else reply
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", asked.headers.get("range", ""))
        if not (wanted and self.ranges and reply.status == 200):
            return reply
        size = len(reply.body)
        first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
        headers = {**reply.headers, "Content-Range": f"bytes {first}-{last}/{size}"}
        return Reply(reply.body[first : last + 1], 206, headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner = self.server.owner
        owner._connections.add(self.connection)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.rfile.read(int(headers.get("content-length", 0)))
        address = urlsplit(self.path)
        asked = Asked(self.command, unquote(address.path), headers, address.query)
        reply = owner.answer(asked)
        self.close_connection = reply.stall or reply.cut_at is not None
        if reply.stall:
            self.connection.settimeout(60)
            self.rfile.read(1)
            return
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.close_connection |= reply.headers.get("Content-Length", "") is None
        self.end_headers()
        if self.command != "HEAD":
            body = reply.body[: reply.cut_at]
            asked.sent = len(body)
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Forwarder(WebServer):
    """Redirects each request to the same path on another site, as some mirrors do."""

    def __init__(self, target):
        super().__init__()
        self.target = target

    def page(self, asked):
        return Reply(status=308, headers={"Location": f"{self.target}{asked.path}?{asked.query}"})
