"""Rows with media reach ranks under the promises of text, however large they are."""

import json
import shutil
import sys

import numpy as np
import pytest

from calibfeed import Client, InvalidRequest, Recipe
from harness import media
from harness.commands import run
from harness.media import SMOLVLM, assert_same, chat, own_batch, picture, shown, write_jsonl
from harness.memory import peak_of_build
from harness.programs import ROOT


def captioned(folder, count, *size):
    folder.mkdir()
    for seed in range(count):
        picture(seed, *size).save(folder / f"{seed}.png")
    records = [{"image": f"{seed}.png", "caption": f"Number {seed}."} for seed in range(count)]
    return write_jsonl(folder / "rows.jsonl", records)


def own_chat(seed, *size):
    return chat([shown(picture(seed, *size)), "Describe the image."], [f"Number {seed}."])


@pytest.mark.slow
def test_ranks_get_their_shares_from_a_server_that_cannot_see_their_files(
    start_server, qwen, tmp_path
):
    folder, reference = qwen
    source = captioned(tmp_path / "private", 6)
    # In a mount namespace of its own, an empty file system covers the caller's folder.
    cover = f'mount -t tmpfs none {source.parent} && test ! -e {source} && exec "$@"'
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", cover, "sh"]
    if not shutil.which("unshare"):
        pytest.skip("hiding a folder from a process needs Linux")
    server = start_server(prefix=unshare)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 4]
    torchrun += ["--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    script = ROOT / "tests/server/pipeline/media/image_rank.py"
    env = {"CALIBFEED_SERVER": server.address}
    run(*torchrun, "--rdzv-endpoint", "127.0.0.1:0", script, source, folder, tmp_path, env=env)

    for rank, seeds in enumerate([(0, 1, 2), (0, 1, 2), (3, 4, 5), (3, 4, 5)]):
        expected = own_batch(reference, [own_chat(seed) for seed in seeds])
        assert_same(np.load(tmp_path / f"{rank}.npz"), expected)
    assert len(server.events("build_finished")) == 1


def test_rows_of_many_megabytes_survive_a_broken_stream(start_server, qwen, tmp_path):
    folder, reference = qwen
    server, size = start_server(), (980, 980)
    recipe = Recipe(
        captioned(tmp_path / "large", 3, *size), tokenizer=folder, num_samples=3, shuffle=False
    )
    dataset = Client(server.address).prepare(recipe)
    assert dataset.manifest["files"]["table.arrow"]["size"] > 3 * 4 * 1024**2
    for seed, batch in zip(range(3), dataset.numpy(prefetch=0), strict=True):
        assert_same(batch, own_batch(reference, [own_chat(seed, *size)]))
        if seed == 0:
            server.kill()
            server.start()


def test_a_kept_image_stays_whole_while_dropped_ones_lend_their_memory(prepare, qwen, tmp_path):
    folder, reference = qwen
    size, kept = (560, 560), {}
    for seed, batch in enumerate(prepare(captioned(tmp_path / "six", 6, *size), folder).loader()):
        expected = own_batch(reference, [own_chat(seed, *size)])
        assert_same(batch, expected)
        assert batch["pixel_values"].nbytes > 4 * 1024**2
        if seed in (1, 4):
            kept[seed] = batch["pixel_values"][5:], expected["pixel_values"][5:]
    assert [np.array_equal(*pair) for pair in kept.values()] == [True, True]


def test_layouts_and_repeats_carry_the_images_along(prepare, qwen, tmp_path):
    folder, reference = qwen
    dataset = prepare(captioned(tmp_path / "five", 5), folder)
    for options in (
        {"layout": "strided", "order": "shuffled", "tail": "pad"},
        {"layout": "dynamic", "job": "images"},
    ):
        seen = set()
        for rank in range(2):
            plan = {"batch_size": 2, "dp_rank": rank, "dp_size": 2, "extra_columns": ["row_id"]}
            for batch in dataset.numpy(**plan, **options):
                seen.update(rows := batch.pop("row_id").tolist())
                assert_same(batch, own_batch(reference, [own_chat(row) for row in rows]))
        assert seen == set(range(5))


@pytest.mark.slow
def test_a_build_s_memory_does_not_grow_with_the_table(start_server, tmp_path):
    """With one core, the worker that is measured also maps every image."""
    server, source = start_server(cores=1), captioned(tmp_path / "many", 48, 256, 256)
    options = {"tokenizer": SMOLVLM, "processor_kwargs": media.FEW_TILES}
    Client(server.address).prepare(Recipe(source, num_samples=1, **options))
    (_, _, few), (dataset, _, many) = (
        peak_of_build(server, Recipe(source, num_samples=count, **options)) for count in (4, 48)
    )
    assert dataset.manifest["files"]["table.arrow"]["size"] > 150 * 1024**2
    assert many - few < 30


def test_show_lists_each_row_s_tensors_and_export_refuses(prepare, qwen, server, tmp_path):
    folder, reference = qwen
    dataset = prepare(captioned(tmp_path / "one", 1), folder)
    show = [sys.executable, "-m", "calibfeed", "show", dataset.id, "--server", server.address]
    [row] = json.loads(run(*show, "--json"))["rows"]
    own = own_batch(reference, [own_chat(0)])
    del own["input_ids"], own["attention_mask"]
    assert {t["name"]: (t["dtype"], tuple(t["shape"])) for t in row["tensors"]} == {
        name: (tensor.dtype.name, tensor.shape) for name, tensor in own.items()
    }
    assert "pixel_values" in run(*show)
    with pytest.raises(InvalidRequest, match="an export would lose them"):
        dataset.export(tmp_path / "out.parquet")
