"""What we declare, what we import and what we lock agree."""

import ast
import re
import sys
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.environments import LOCKS
from harness.programs import ROOT

WRITTEN = [path for path in sorted(LOCKS.glob("*.txt")) if path.read_text().startswith("# Written")]


def applies(requirement, extra=""):
    return not requirement.marker or requirement.marker.evaluate({"extra": extra})


def declared(extras):
    found = [Requirement(line) for line in requires("calibfeed")]
    wanted = [item for item in found for extra in extras.split(",") if applies(item, extra)]
    return {canonicalize_name(item.name): item for item in wanted}


def pins(lock):
    return [Requirement(line) for line in lock.read_text().splitlines()[1:]]


def imported_packages(folder):
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names.add(node.module.partition(".")[0])
    return names - sys.stdlib_module_names - {"calibfeed", "calibfeed_server"}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it cannot tell which package has a module")
@pytest.mark.parametrize(
    ("folder", "extras"), [("client", "torch,openai"), ("server", "cluster,media,ray")]
)
def test_every_package_that_we_import_is_declared(folder, extras):
    providers = packages_distributions()
    ours = declared(extras)
    undeclared = {
        name
        for name in imported_packages(folder)
        if not any(canonicalize_name(provider) in ours for provider in providers.get(name, []))
    }
    # It is used only where the user has it, and would hold back NumPy for everyone else.
    assert undeclared <= {"mistral_common"}


@pytest.mark.parametrize(
    ("lock", "extras"),
    [("dev", "all,ray"), ("python-3.10", "all,ray"), ("server", "cluster,media")],
)
def test_the_locks_meet_what_we_declare(lock, extras):
    path = LOCKS / f"{lock}.txt"
    locked = {pin.name: next(iter(pin.specifier)).version for pin in pins(path) if applies(pin)}
    unmet = [
        str(wanted)
        for name, wanted in declared(extras).items()
        if name not in locked or locked[name] not in wanted.specifier
    ]
    assert unmet == [], "run `make lock`"


@pytest.mark.parametrize("lock", WRITTEN, ids=lambda path: path.stem)
def test_a_lock_holds_plain_versions_that_suit_any_build_of_torch(lock):
    for pin in pins(lock):
        assert re.fullmatch(r"==[\w.]+", str(pin.specifier)), pin
        assert not re.match(r"cuda-|nvidia-(cu|nccl)|triton$", pin.name), pin


def test_the_tokenizer_tests_run_on_the_releases_of_transformers_that_they_name():
    found = {
        lock.stem: Version(next(iter(pin.specifier)).version)
        for lock in WRITTEN
        for pin in pins(lock)
        if pin.name == "transformers" and applies(pin)
    }
    [oldest] = declared("server")["transformers"].specifier
    assert found["transformers-oldest"] == Version(oldest.version)
    assert found["transformers-llm-compressor"] == found["llm-compressor"]
    assert found["transformers-newest"] == max(found.values())
