"""Servers of OpenAI's chat API on loopback: a scripted one for faults, and `transformers serve`."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from harness.ports import vacant_address
from harness.server import wait_for
from harness.web import LoopbackServer

MODEL = "tiny/model"
TRIAL = "Say OK."
# Replies that are none: the connection is closed at once, or is left open until the caller goes.
HANG_UP, STALL = object(), object()


def completion(content, finish_reason="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def failure(status, message="No."):
    return status, {"error": {"message": message}}


def last_words(body):
    return body["messages"][-1]["content"]


class ScriptedServer(LoopbackServer):
    """Answers with a prompt's last words in capitals, or with what `replies` has for those words.

    A reply is a status with a body, or a function that gives one. `usual` replaces the capitals.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.usual, self.key = {}, None, None
        self.bodies, self.authorizations = [], set()
        self.stalled = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def asked(self):
        """The last words of each prompt since the last call, without the trials."""
        bodies, self.bodies = self.bodies, []
        return [last_words(body) for body in bodies if last_words(body) != TRIAL]

    def reply(self, path, authorization, body):
        self.authorizations.add(authorization)
        self.bodies.append(body)
        if path != "/v1/chat/completions" or body["model"] != MODEL:
            return failure(404, "Not here.")
        if self.key and authorization != f"Bearer {self.key}":
            return failure(401, f"This is the wrong key: {authorization}.")
        words = last_words(body)
        reply = self.replies.get(words) or self.usual or completion(words.upper())
        return reply() if callable(reply) else reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply(self.path, self.headers["Authorization"], body)
        if reply is STALL:
            self.server.stalled.add(self)
            select.select([self.connection], [], [], 120)
            self.server.stalled.remove(self)
        elif reply is not HANG_UP:
            status, content = reply
            is_page = isinstance(content, str)
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if is_page else "application/json")
            self.send_header("Retry-After-Ms", "1")
            with contextlib.suppress(OSError):
                self.end_headers()
                self.wfile.write((content if is_page else json.dumps(content)).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def transformers_serve(model, folder):
    """Runs the real server for one model, and yields its URL."""
    with vacant_address() as address:
        host, port = address.split(":")
    command = [Path(sys.executable).with_name("transformers"), "serve", model]
    command += ["--host", host, "--port", port, "--device", "cpu", "--dtype", "float32"]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (folder / "serve.log").open("w") as log:
        env = os.environ | quiet | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def listens():
        assert process.poll() is None, (folder / "serve.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    try:
        wait_for(listens, 300)
        yield f"http://{address}/v1"
    finally:
        process.kill()
        process.wait()
