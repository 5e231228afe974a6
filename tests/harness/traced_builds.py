"""Servers whose workers note each chunk that they map, and recipes of many chunks."""

import collections
import json
import os
import random
from typing import NamedTuple

import calibfeed
from harness.jobs import python_hook
from harness.server import wait_for
from harness.tables import WORD_TEMPLATE, WORDS, turns, word_reference

CHUNK_RECORDS = 50

# It runs as a worker starts, here or on Ray. `ORDERS` is read for each chunk, and can make it slow
# or fatal. "cpu" is spent only in a build's own process, where it decides whether to get help.
_HOOK = """
import json, os, resource, signal, sys, time

def note(**fields):
    with open(TRACE, "a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\\n")

def install():
    import psutil
    from calibfeed_server.builds import tasks
    from calibfeed_server.builds.executors import parallel
    from calibfeed_server.pipeline import mapping, plan
    from calibfeed_server.pipeline.tokenizer import loading
    from calibfeed_server.runtime.thread_pools import POOLS

    plan.CHUNK_RECORDS = CHUNK_RECORDS
    parallel._WORTH_FORKING_SECONDS /= 4  # As chunks are small here, so is the work that pays.
    parallel._WORTH_MAPPING_BESIDE_SECONDS = parallel._WORTH_FORKING_SECONDS
    real_map, real_load, real_run = mapping.Mapper.__call__, loading.load_tokenizer, tasks.Task.run
    folding, file_limits = set(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def run(*arguments):
        folding.add(os.getpid())
        return real_run(*arguments)

    def load(*arguments, **options):
        note(loaded=True)
        return real_load(*arguments, **options)

    def traced(self, chunk):
        started, helper = time.time(), os.getpid() not in folding
        with open(ORDERS) as file:
            orders = json.load(file).get(str(self.plan.recipe.seed), {})
        until = time.thread_time() + orders.get("cpu", 0) * (not helper)
        while time.thread_time() < until:
            pass
        time.sleep(orders.get("sleep", 0) + orders.get("slow", {}).get(str(chunk.number), 0))
        if chunk.number >= orders.get("hang", sys.maxsize):
            time.sleep(120)
        if chunk.number >= orders.get("crash", sys.maxsize):
            os.kill(os.getpid(), signal.SIGKILL)
        if helper and chunk.number in orders.get("kill", ()):
            os.kill(os.getpid(), signal.SIGKILL)
        if helper and chunk.number in orders.get("hog", ()):
            ballast = b"x" * 500 * 1024**2
            time.sleep(120)
        encoder = self.contexts[0].encoder
        encoder.mismatched |= chunk.number == orders.get("mismatch")
        mapped = real_map(self, chunk)
        resource.setrlimit(resource.RLIMIT_FSIZE, file_limits)  # The note must always fit.
        note(
            seed=self.plan.recipe.seed, number=chunk.number, helper=helper, started=started,
            ended=time.time(), threads=len(os.listdir("/proc/self/task")),
            source=chunk.source, node=os.environ.get("TEST_NODE"), mismatched=encoder.mismatched,
            memory=psutil.Process().memory_info().rss / 1024**2, resting=POOLS.resting,
        )
        if helper and chunk.number >= orders.get("no_room", sys.maxsize):
            # As on a disk that fills up, the kernel takes the result's start and refuses the rest.
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, file_limits[1]))
        return mapped

    mapping.Mapper.__call__, loading.load_tokenizer, tasks.Task.run = traced, load, run

if "calibfeed_server.builds.worker" in sys.orig_argv or "default_worker.py" in str(sys.orig_argv):
    install()
"""


class Mapping(NamedTuple):
    pid: int
    seed: int
    source: int
    number: int
    helper: bool  # Whether it was another process than the build's own.
    started: float
    ended: float
    threads: int
    node: str | None  # Of Ray's.
    mismatched: bool
    memory: float  # Of the process, in MiB.
    resting: bool  # Whether the process kept its thread pools idle.


class Trace:
    """Builds are told apart by their recipe's seed. Give `env` to a server or a Ray node."""

    def __init__(self, folder):
        self._notes, self._orders = folder / "trace.jsonl", folder / "orders.json"
        names = {"TRACE": str(self._notes), "ORDERS": str(self._orders)}
        names["CHUNK_RECORDS"] = CHUNK_RECORDS
        code = "".join(f"{name} = {value!r}\n" for name, value in names.items()) + _HOOK
        paths = [python_hook(folder, code)["PYTHONPATH"], os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self._notes.touch()
        self._orders.write_text("{}")

    def order(self, seed, **orders):
        """Replaces what is done to the chunks of one seed's builds."""
        draft = self._orders.with_suffix(".new")
        draft.write_text(json.dumps(json.loads(self._orders.read_text()) | {str(seed): orders}))
        draft.replace(self._orders)

    def mapped(self, seed, since=0):
        found = [Mapping(**note) for note in self._read() if note.get("seed") == seed]
        return [each for each in found if each.started >= since]

    def wait_for_chunks(self, seed, count):
        wait_for(lambda: len(self.mapped(seed)) >= count)

    def loads(self):
        """How often each process has loaded a tokenizer."""
        return collections.Counter(note["pid"] for note in self._read() if "loaded" in note)

    def _read(self):
        return [json.loads(line) for line in self._notes.read_text().split("\n")[:-1]]


def most_at_once(mappings):
    return max(sum(m.started <= one.started < m.ended for m in mappings) for one in mappings)


def write_tokenizer(folder):
    word_reference(bos=True, eos=True, template=WORD_TEMPLATE).save_pretrained(folder)
    return folder


def numbered_texts(count):
    """Record N is the three digits of N in base 200, so its ids follow from arithmetic."""
    return [{"text": " ".join(WORDS[d] for d in _digits(n))} for n in range(count)]


def numbered_rows(count):
    return [[1, *(digit + 6 for digit in _digits(n)), 2] for n in range(count)]


def _digits(number):
    return number // 200**2, number // 200 % 200, number % 200


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def in_order(source, tokenizer, seed, **options):
    options = {"num_samples": None, "shuffle": False, **options}
    return calibfeed.Recipe(source, tokenizer=tokenizer, seed=seed, **options)


def random_recipes(folder, tokenizer, count):
    """Seeded recipes with mixes, packing, `dedupe`, bad rows and masks. The seeds are 0, 1, ..."""
    rng = random.Random(0)

    def text():
        # Few words and short texts make for duplicates.
        return " ".join(rng.choices(WORDS[:3], k=rng.choice([0, 1, 2, 3, 9, 30])))

    def lines(name, record):
        bad = ['{"text": ', '{"text": 7}', "[]"]
        made = (
            rng.choice(bad) if rng.random() < 0.03 else json.dumps(record()) for _ in range(700)
        )
        (folder / name).write_text(json.dumps(record()) + "\n" + "\n".join(made) + "\n")
        return folder / name

    paths = [
        lines("texts.jsonl", lambda: {"text": text()}),
        lines("chats.jsonl", lambda: {"messages": turns(text(), text(), text(), text())}),
        lines("more.jsonl", lambda: {"messages": turns(text(), text())}),
    ]
    fits = ["pack", "truncate", "pack_whole", "window", "pack", "full"]
    return [
        calibfeed.Recipe(
            [calibfeed.Source(path) for path in rng.sample(paths, 1 + seed % 3)],
            tokenizer=tokenizer,
            seed=seed,
            fit=fits[seed % len(fits)],
            seq_len=rng.choice([16, 33]),
            num_samples=rng.choice([None, 300]),
            allow_fewer=True,
            skip=rng.choice([0, 7]),
            shuffle=rng.random() < 0.7,
            dedupe=seed % 4 < 2,
            loss_mask=None if seed in (0, 2, 6) else "assistant",  # Masks meet every `fit`.
            on_bad_row="skip",
        )
        for seed in range(count)
    ]


def contents(dataset):
    """The digests of a table's files, and its report."""
    return dataset.id, dataset.manifest["files"], dataset.manifest["report"]
