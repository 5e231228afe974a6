"""The package as users get it: built, and installed away from the checkout."""

import json
import re
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from harness.commands import run
from harness.environments import LOCKS, install
from harness.manual import write_corpus
from harness.models import SMOL, reference
from harness.pages import README, blocks
from harness.programs import ROOT, program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that both are known to be whole."""
    folder = tmp_path_factory.mktemp("dist")
    uv = program("uv", environment="uv")
    run(uv, "build", ROOT, "--out-dir", folder, "--build-constraints", LOCKS / "build.txt")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_first_example_runs_after_an_install(origin, wheel, tmp_path):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    url = wheel.as_uri() if origin == "wheel" else f"git+{ROOT.as_uri()}"
    python = install(tmp_path, f"calibfeed[all] @ {url}", "--constraints", LOCKS / "dev.txt")
    example = next(block for block in blocks(README) if block.language == "python")
    (tmp_path / "example.py").write_text(example.code)

    cache = {"CALIBFEED_CACHE_DIR": str(tmp_path / "cache")}
    printed = run(python, "example.py", cwd=tmp_path, env=cache)

    assert printed.splitlines() == ["torch.Size([8, 256])"] * 4
    where = run(python, "-c", "import calibfeed; print(calibfeed.__file__)", cwd=tmp_path)
    assert where.startswith(str(tmp_path / "venv"))


THIN_CLIENT = """
import json, sys
from importlib.metadata import distributions
import calibfeed

recipe = calibfeed.Recipe(
    "corpus.jsonl", tokenizer=sys.argv[1], num_samples=6, seq_len=32, shuffle=False
)
try:
    calibfeed.Client().prepare(recipe)
except calibfeed.CalibfeedError as error:
    without_server = str(error)
with calibfeed.Client(sys.argv[2]) as client:
    dataset = client.prepare(recipe)
    rows = [row for batch in dataset.numpy(batch_size=4) for row in batch["input_ids"].tolist()]
installed = {found.metadata["Name"].lower(): found.version for found in distributions()}
print(json.dumps([installed, dataset.id, rows, without_server]))
"""


def declared_floor(name):
    [line] = [line for line in requires("calibfeed") if re.fullmatch(rf"{name}>=[\d.]+", line)]
    [floor] = Requirement(line).specifier
    return Version(floor.version)


def test_the_client_works_alone_on_the_oldest_versions_that_we_declare(wheel, server, tmp_path):
    # Releases that have no wheel for this Python are passed over.
    oldest = ["--resolution", "lowest-direct", "--only-binary", ":all:"]
    python = install(tmp_path, wheel, "--requirements", ROOT / "pyproject.toml", *oldest)
    corpus = write_corpus(tmp_path / "corpus.jsonl")

    printed = run(python, "-c", THIN_CLIENT, SMOL, server.address, cwd=tmp_path)

    installed, dataset_id, rows, without_server = json.loads(printed)
    assert not installed.keys() & {"pyarrow", "datasets", "transformers", "torch"}
    assert Version(installed["grpcio"]) == declared_floor("grpcio")
    # Its release 5.29.0 was withdrawn, so the patch level may be higher.
    assert Version(installed["protobuf"]).release[:2] == declared_floor("protobuf").release
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()[:6]]
    assert rows == reference(SMOL)(texts, truncation=True, max_length=32)["input_ids"]
    assert "calibfeed[server]" in without_server
    command = python.with_name("calibfeed")
    assert dataset_id in run(command, "ls", "--json", "--server", server.address)
