"""A stand-in for the Hugging Face Hub's data sets, which tests cannot reach."""

import hashlib
import io
import json
import re

import pyarrow.parquet as pq
import yaml

from harness.old_packages import arrow_table
from harness.web import Reply, WebServer


def parquet_bytes(rows, **options):
    buffer = io.BytesIO()
    pq.write_table(arrow_table(rows), buffer, **options)
    return buffer.getvalue()


def card(*configs):
    """A README.md that declares these configs."""
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\nA data set.\n".encode()


class Hub(WebServer):
    def __init__(self):
        super().__init__()
        self.commits = {}  # (repository, commit) to its files.
        self.branches = {}  # (repository, branch) to its commit.
        self.gated = {}  # A repository to the token that opens it.
        self.cdn = None  # A WebServer that data files are redirected to.

    def environment(self, home):
        """The variables that point a server at this Hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_DOWNLOAD_TIMEOUT": "5",
        }

    def publish(self, repository, files, branch="main"):
        """Returns the commit."""
        digest = hashlib.sha1(repository.encode())
        for name, data in files.items():
            digest.update(name.encode() + data)
        commit = digest.hexdigest()
        self.commits[repository, commit] = files
        self.branches[repository, branch] = commit
        return commit

    def page(self, asked):
        match = re.fullmatch(
            # Only the address of a model's file names no kind.
            r"(?:(?:/api)?/(?:datasets|models)|(?=/[^/]+/[^/]+/resolve/))/([^/]+/[^/]+)"
            r"(?:/(resolve|revision|tree|paths-info)/(refs/convert/parquet|[^/]+)/?(.*))?",
            asked.path,
        )
        if not match or all(known != match[1] for known, _ in self.commits):
            return _refusal(401, "RepoNotFound")
        repository, verb, revision, name = match.groups()
        commit = self.branches.get((repository, revision or "main"), revision)
        files = self.commits.get((repository, commit))
        if files is None:
            return _refusal(404, "RevisionNotFound")
        if verb == "resolve":
            return self._file(asked, repository, commit, name)
        if verb == "tree":
            return _tree(files, name, "recursive=true" in asked.query.lower())
        if verb == "paths-info":
            return _json([])
        siblings = [{"rfilename": name} for name in files]
        return _json({"id": repository, "sha": commit, "siblings": siblings})

    def _file(self, asked, repository, commit, name):
        token = self.gated.get(repository)
        allowed = not token or asked.headers.get("authorization") == f"Bearer {token}"
        if not allowed and name != "README.md":
            return _refusal(401, "GatedRepo")
        data = self.commits[repository, commit].get(name)
        if data is None:
            return Reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.cdn and name != "README.md":
            self.cdn.pages[f"/{commit}/{name}"] = data
            return Reply(b"", 302, {"Location": f"{self.cdn.url}/{commit}/{name}?signature=s"})
        return Reply(data, 200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(commit + name)}"'})


def _oid(text):
    return hashlib.sha1(text.encode()).hexdigest()


def _refusal(status, code):
    return Reply(b"", status, {"X-Error-Code": code})


def _json(value):
    return Reply(json.dumps(value).encode(), 200, {"Content-Type": "application/json"})


def _tree(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for name, data in files.items():
        parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
        for depth in range(1, len(parts) + 1 if recursive else min(len(parts), 1) + 1):
            path = prefix + "/".join(parts[:depth])
            kind, size = ("file", len(data)) if path == name else ("directory", 0)
            entries[path] = {"type": kind, "path": path, "size": size, "oid": _oid(path)}
    return _json(list(entries.values())) if entries else _refusal(404, "EntryNotFound")
