"""A recipe with everything resolved, and the keys that follow from its content."""

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from calibfeed.contract.errors import InvalidRequest, Unauthorized
from calibfeed.contract.options import changed_options, option_names
from calibfeed.contract.recipe import File, Files, Recipe
from calibfeed_server.pipeline.version import PIPELINE_VERSION
from calibfeed_server.runtime.libraries import library_version
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.access import Access
from calibfeed_server.sources.kinds import data_root, modelscope, revisions
from calibfeed_server.sources.kinds.base import ResolvedSource
from calibfeed_server.sources.kinds.s3 import StoredObjects
from calibfeed_server.sources.resolving import resolve
from calibfeed_server.store.digests import json_digest
from calibfeed_server.store.local.tables import ID_LENGTH
from calibfeed_server.store.local.uploads import check_size

_LOADED_WITH = (
    *("transformers", "tokenizers", "sentencepiece", "tiktoken", "mistral-common"),
    *("pillow", "soundfile", "soxr", "torch", "torchvision"),
)


@dataclass(frozen=True)
class ResolvedTokenizer:
    """A Hub repository at a commit, or files with their places on this machine."""

    label: str
    trust_remote_code: bool
    commit: str | None = None
    files: tuple[tuple[str, Path, str], ...] = ()  # Name, place and digest.
    note: str | None = None
    remote: modelscope.TokenizerFiles | None = None  # Where a build gets the files from.

    @property
    def content(self) -> list[Any]:
        return [self.label, self.commit] if self.commit else [(n, d) for n, _, d in self.files]

    @property
    def revision(self) -> str | None:
        """Its commit on the Hub or on ModelScope."""
        return self.remote.revision if self.remote else self.commit

    @property
    def settings(self) -> str | None:
        """Stands for its config. That has a target's language, which its fingerprint lacks."""
        own = (digest for name, _, digest in self.files if name == "tokenizer_config.json")
        return self.commit or next(own, None)

    @functools.cached_property
    def key(self) -> str:
        """Equal keys load as equal tokenizers, so a cache hit need not load one."""
        versions = list(map(library_version, _LOADED_WITH))
        return json_digest(
            ["tokenizer", self.content, self.trust_remote_code, versions, PIPELINE_VERSION]
        )


@dataclass(frozen=True)
class ResolvedRecipe:
    recipe: Recipe
    all_sources: tuple[ResolvedSource, ...]  # As in `Recipe`, the sample of `like` is the last.
    tokenizer: ResolvedTokenizer
    prefers_version_1: bool = False  # Whether a cached table of that pipeline is the answer.
    # Results that take long for a recipe of many files. A copy starts without them.
    kept: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": {}}

    @property
    def sources(self) -> tuple[ResolvedSource, ...]:
        return self.all_sources[:-1] if self.recipe.like else self.all_sources

    @property
    def on_s3(self) -> list[bool]:
        """For each of `all_sources`, whether it is on S3, which a copy of a worker cannot read."""
        return [isinstance(source.data, StoredObjects) for source in self.all_sources]

    @property
    def notes(self) -> list[str]:
        notes = [note for source in self.all_sources for note in source.notes]
        return [*notes, self.tokenizer.note] if self.tokenizer.note else notes

    @property
    def notes_on_files(self) -> list[str]:
        """The notes on the caller's own files, which follow from their names alone."""
        pairs = zip(self.recipe.all_sources, self.all_sources, strict=True)
        return [note for one, own in pairs if isinstance(one.path, Files) for note in own.notes]

    @property
    def downloads(self) -> list[str]:
        """The digests of the files that a build keeps in the cache, or fetches into it."""
        files = self.tokenizer.remote.files if self.tokenizer.remote else ()
        digests = [digest for source in self.all_sources for digest in source.data.downloads()]
        return [*digests, *(file.sha256 for file in files)]

    def identity(self, fingerprint: str) -> dict[str, Any]:
        """All that decides the rows. Defaults are left out, so a new option changes no old id."""
        options = changed_options(self.recipe, "rows")
        for name, value in options.items():
            if isinstance(value, dict):
                # A template may print a nested object, so the order of its keys counts.
                options[name] = {key: json.dumps(item) for key, item in value.items()}
        by_compat = functools.partial(_by_compat, self.recipe)
        sources = [
            {"data": each.identity, **changed_options(each.source, "rows"), **by_compat(each)}
            for each in self.all_sources
        ]
        like = {"like": sources.pop()} if self.recipe.like else {}
        if self.recipe.sources[0].target:
            options["target_settings"] = self.tokenizer.settings
        return {
            "pipeline": PIPELINE_VERSION,
            "sources": sources,
            "tokenizer": fingerprint,
            "options": options,
            **like,
        }

    def dataset_id(self, fingerprint: str) -> str:
        return self._digest(fingerprint)[:ID_LENGTH]

    @property
    def key(self) -> str:
        """Names the request before the tokenizer is loaded. Several may lead to one dataset id."""
        return self._digest(self.tokenizer.key)

    def _digest(self, fingerprint: str) -> str:
        if (key := ("digest", fingerprint)) not in self.kept:
            self.kept[key] = json_digest(self.identity(fingerprint))
        return str(self.kept[key])

    def describe(self, fingerprint: str) -> dict[str, Any]:
        """The resolved recipe, for the manifest."""
        tokenizer = _describe_location(self.recipe.tokenizer)
        if revision := self.tokenizer.revision:
            tokenizer = {"path": self.tokenizer.label, "revision": revision}
        exact = [resolved.exact for resolved in self.all_sources]
        sources = [_describe_location(one.path) | changed_options(one) for one in exact]
        like = sources.pop() if self.recipe.like else None
        return {
            "sources": sources,
            "tokenizer": {**tokenizer, "fingerprint": fingerprint},
            **{name: getattr(self.recipe, name) for name in option_names(Recipe)},
            "exclude": list(self.recipe.exclude),
            "like": like,
        }


def _by_compat(recipe: Recipe, source: ResolvedSource) -> dict[str, Any]:
    """What the recipe's `compat` adds to a source's identity."""
    if recipe.compat is None:
        return {}
    # It imports the pipeline, which is slow. The first call comes from `resolve_recipe`'s thread.
    from calibfeed_server.compat.table import RULES

    return RULES[recipe.compat](source).identity()


def _keeping_preset(recipe: Recipe, source: ResolvedSource) -> ResolvedSource:
    """Leaves a preset's name in the resolved recipe, if `compat` treats its address otherwise."""
    if _by_compat(recipe, source) == _by_compat(recipe, replace(source, source=source.exact)):
        return source
    return replace(source, exact=replace(source.exact, path=f"preset://{source.source.label}"))


def _describe_location(location: Any) -> dict[str, Any]:
    if not isinstance(location, Files):
        return {"path": location}
    files = [{"name": f.name, "digest": f.digest, "size": f.size} for f in location.files]
    return {"path": location.label, "files": files}


def callers_files(recipe: Recipe) -> list[File]:
    places = [recipe.tokenizer, *(source.path for source in recipe.all_sources)]
    return [file for place in places if isinstance(place, Files) for file in place.files]


def resolve_recipe(recipe: Recipe, access: Access) -> ResolvedRecipe:
    """Fixes sources and tokenizer to commits or digests. It may ask the network and so block."""
    settings = access.settings
    settings.enforce("max_seq_len", recipe.seq_len, f"seq_len={recipe.seq_len}")
    files = callers_files(recipe)
    uploaded = [file for file in files if not file.local_path]
    if len(uploaded) < len(files) and not settings.embedded:
        raise Unauthorized("Only an embedded server reads a caller's path. Upload the file.")
    if largest := max(uploaded, key=lambda file: file.size, default=None):
        check_size(largest.size, largest.name, settings)
    tokenizer = resolve_tokenizer(recipe, access)
    sources = (_keeping_preset(recipe, resolve(source, access)) for source in recipe.all_sources)
    return ResolvedRecipe(recipe, tuple(sources), tokenizer)


def resolve_again(earlier: ResolvedRecipe, access: Access) -> ResolvedRecipe:
    """Resolves a recipe that was resolved before, and returns `earlier` itself if nothing moved.

    The caller's own files are named by their digests, so only the other sources are asked.
    """
    recipe = earlier.recipe
    tokenizer = resolve_tokenizer(recipe, access)
    sources = tuple(
        known if isinstance(one.path, Files) else _keeping_preset(recipe, resolve(one, access))
        for one, known in zip(recipe.all_sources, earlier.all_sources, strict=True)
    )
    same = (tokenizer, sources) == (earlier.tokenizer, earlier.all_sources)
    return earlier if same else ResolvedRecipe(recipe, sources, tokenizer)


def resolve_tokenizer(recipe: Recipe, access: Access) -> ResolvedTokenizer:
    given, trust = recipe.tokenizer, recipe.trust_remote_code
    if isinstance(given, Files):
        check_trust(trust, None, access.settings)
        files = sorted((file.name, access.locate(file), file.digest) for file in given.files)
        return ResolvedTokenizer(given.label, trust, files=tuple(files))
    if given.startswith("data://"):
        check_trust(trust, None, access.settings)
        return ResolvedTokenizer(given, trust, files=tuple(data_root.files(given, access)))
    if given.startswith("ms://"):
        check_trust(trust, None, access.settings)
        remote = modelscope.resolve_tokenizer(given, access, with_code=trust)
        files = [(f.name, access.uploads.path(f.sha256), f.sha256) for f in remote.files]
        label = f"ms://{remote.repository.name}"
        return ResolvedTokenizer(label, trust, files=tuple(files), note=remote.note, remote=remote)
    name = given.removeprefix("hf://")
    if "://" in name:
        raise InvalidRequest("A tokenizer is a Hub id, a folder, ms://ORG/NAME or data://NAME.")
    repo, _, branch = name.partition("@")
    check_trust(trust, repo, access.settings)
    revision = revisions.resolve("model", repo, branch or None, access)
    return ResolvedTokenizer(repo, trust, commit=revision.commit, note=revision.note)


def check_trust(trust: bool, repo: str | None, settings: Settings) -> None:
    if trust and not settings.embedded and repo not in settings.allow_remote_code:
        raise Unauthorized(
            "This server runs a tokenizer's own code only for Hub repositories that its operator "
            "lists with --allow-remote-code. Most tokenizers need none: leave out "
            "trust_remote_code=True."
        )
