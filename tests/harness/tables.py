"""Builds tables in this process from records in memory, and small tokenizers to build them with."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from calibfeed.recipe import Recipe, Source
from calibfeed_server.compat.table import RULES
from calibfeed_server.pipeline.build import Input, build_table
from calibfeed_server.pipeline.mapping import Mapper
from calibfeed_server.pipeline.plan import make_plan
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.pipeline.tokenizer.loading import load_tokenizer
from calibfeed_server.runtime.settings import Settings
from calibfeed_server.sources.kinds.base import ResolvedSource
from calibfeed_server.sources.records import Record, RecordStream, SourceFiles, as_picks
from calibfeed_server.store.table import TABLE_FILE, Table


@dataclass
class Result:
    rows: list
    masks: list | None
    segments: list
    records: list
    sources: list
    report: dict
    model: dict
    engine: str
    files: dict


@functools.cache
def loaded(name):
    return load(name)


def load(where, *, trust_remote_code=False, **settings):
    return load_tokenizer(
        str(where),
        revision=None,
        trust_remote_code=trust_remote_code,
        settings=Settings(**settings),
    )


def wrap(reference):
    return Tokenizer(reference, Settings())


def stream(values):
    """An iterator can be read only once, so the plan's survey sees nothing of it."""

    def records(values):
        for i, value in enumerate(values):
            own = Record(0, i, f"rows.jsonl line {i + 1}", value, size=len(str(value)))
            yield value if isinstance(value, Record) else own

    stored = values if isinstance(values, list) else []
    files = SourceFiles(["rows.jsonl"], ["its digest"])
    return RecordStream(as_picks(records(values)), files, "in order", lambda: records(stored))


def recipe_and_inputs(parts, like=None, **options):
    """`like` holds the records of that option's sample."""
    sources = [Source(**{"path": f"source{i}", **given}) for i, (_, given) in enumerate(parts)]
    recipe = Recipe(
        sources, tokenizer="unused", like=like and "sample", **{"num_samples": None, **options}
    )
    rules = RULES[recipe.compat](ResolvedSource(sources[0], {}, sources[0], (), data=None))
    streams = [stream(values) for values, _ in parts] + ([stream(like)] if like else [])
    return recipe, [Input(*pair, rules) for pair in zip(recipe.all_sources, streams, strict=True)]


def mapper_of(recipe, inputs, tokenizer):
    return Mapper(make_plan(recipe, inputs, tokenizer.vocab_size, Settings()), tokenizer)


def build(values, tokenizer, *, source=None, **options):
    """`source` holds the options of the Source. `num_samples` is None unless given."""
    return build_mix([(values, source or {})], tokenizer, **options)


def build_mix(
    parts, tokenizer, *, settings=None, progress=lambda *counts: None, executor=None, **options
):
    recipe, inputs = recipe_and_inputs(parts, **options)
    tokenizer = loaded(tokenizer) if isinstance(tokenizer, str) else tokenizer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        built = build_table(
            recipe, inputs, tokenizer, folder, settings or Settings(), progress, (), executor
        )
        table = Table(folder / TABLE_FILE)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def lists(column):
        return column and [column[row].tolist() for row in range(built.num_rows)]

    columns = map(lists, (table.input_ids, table.loss_mask, table.segments, table.record_indexes))
    return Result(*columns, table.source.tolist(), built.report, built.model, built.engine, files)


WORDS = [f"w{number}" for number in range(200)]
SPECIALS = ["<unk>", "<s>", "</s>", "<user>", "<bot>", "<end>"]
UNK, BOS, EOS = 0, 1, 2
WORD_TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} "
    "{{ m.content }} <end> {% endfor %}"
)


def word_reference(*, bos=False, eos=False, template=None):
    """One token a word, so that a test can count. The word `wN` has the id `N + 6`."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(SPECIALS + WORDS)}
    backend = Backend(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> " * bos + "$A" + " </s>" * eos, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


@functools.cache
def word_tokenizer(**options):
    return wrap(word_reference(**options))


def words(count, start=0):
    return " ".join(WORDS[(start + offset) % len(WORDS)] for offset in range(count))


def word_ids(count, start=0):
    return [(start + offset) % len(WORDS) + len(SPECIALS) for offset in range(count)]


def turns(*contents):
    """A chat in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
