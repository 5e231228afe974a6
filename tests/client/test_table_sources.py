"""`table://NAME` as a source. The word "w7" is the token 7, and `EOS` ends a packed record."""

import json

import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed import InvalidRequest, NotFound, Recipe, Source, cli
from harness.words import as_text, served_rows, word_rows, word_tokenizer

ROWS = word_rows(1500, 6)
EOS = 1999
ALL = {"num_samples": None, "shuffle": False}


def edited_tokenizer(folder, swap=(), **config):
    word_tokenizer(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {f"w{a}": b for a, b in zip(swap, swap[::-1], strict=True)}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """A tokenizer with the vocabulary of `words`, but with an EOS and a chat template."""
    config = {"eos_token": f"w{EOS}", "chat_template": "{{ messages[0].content }}"}
    return edited_tokenizer(tmp_path_factory.mktemp("ending"), **config)


@pytest.fixture
def table(client, ending):
    """Makes a table of rows of ids, or of records, and gives it a name."""

    def make(name, rows=ROWS, **options):
        rows = [row if isinstance(row, dict) else as_text(row) for row in rows]
        recipe = Recipe(Source(rows=rows), **{"tokenizer": ending, **ALL, **options})
        return client.prepare(recipe, name=name, move=True)

    return make


def column(dataset, name, **options):
    return [batch[name][0].tolist() for batch in dataset.numpy(dp_size=1, **options)]


@pytest.mark.parametrize("given", ["its own", "the same vocabulary", "none"])
def test_a_table_gives_its_own_rows_again(client, table, words, ending, given):
    original = table("source/plain")
    tokenizer = {"its own": ending, "the same vocabulary": words, "none": None}[given]
    again = client.prepare(Recipe("table://source/plain", tokenizer=tokenizer, **ALL))
    assert (served_rows(again), again.digest) == (ROWS, original.digest)
    if given == "none":
        assert again.manifest["model"] == original.manifest["model"]


def test_a_table_is_cut_packed_sliced_and_mixed(client, table, ending):
    table("source/plain")

    def rows(source="table://source/plain", **options):
        return served_rows(client.prepare(Recipe(source, **ALL | options)))

    assert rows(seq_len=2) == [row[:2] for row in ROWS]
    assert rows(seq_len=8, fit="pack") == [[*ROWS[n], EOS, *ROWS[n + 1], EOS] for n in (0, 2, 4)]
    assert rows(Source("table://source/plain", split="train[4:]")) == ROWS[4:]
    mix = [Source("table://source/plain", num_samples=2), Source(rows=["w5 w6"], num_samples=1)]
    assert sorted(rows(mix, tokenizer=ending, num_samples=3)) == [[5, 6], *ROWS[:2]]
    sample = client.prepare(Recipe("table://source/plain", num_samples=4))
    assert sorted(served_rows(sample) + served_rows(sample.holdout(2))) == ROWS


def test_masks_and_the_borders_of_packed_rows_are_kept(client, table, caplog):
    masks = [[0, n % 2, 1] for n in range(6)]
    records = [{"input_ids": ids, "loss_mask": mask} for ids, mask in zip(ROWS, masks, strict=True)]
    table("source/packed", records, fit="pack_whole", seq_len=9, loss_mask="assistant")

    def made(**options):
        dataset = client.prepare(
            Recipe("table://source/packed", loss_mask="assistant", **ALL | options)
        )
        positions = column(dataset, "position_ids", collate="flatten")
        return served_rows(dataset), column(dataset, "loss_mask"), positions

    def joined(values, width, step):
        return [sum(values[at : at + step], [])[:width] for at in range(0, 6, step)]  # noqa: RUF017

    restarts = [[0, 1, 2]] * 6
    assert made(seq_len=5) == tuple(joined(each, 5, 3) for each in (ROWS, masks, restarts))
    repacked = made(seq_len=6, fit="pack_whole")
    assert repacked == tuple(joined(each, 6, 2) for each in (ROWS, masks, restarts))
    assert "has a loss mask" not in caplog.text
    client.prepare(Recipe("table://source/packed", **ALL))
    assert "has a loss mask, which is left out" in caplog.text


def test_the_id_follows_the_rows_and_the_resolved_recipe_stays_on_them(client, table, tmp_path):
    first = table("source/moving", ROWS[:3])
    twin = table("source/twin", ROWS[:3], seed=1)  # Another id, with the same rows.
    cut = client.prepare(Recipe("table://source/moving", seq_len=2, **ALL))
    for reference in (first.id, first.id[:10], "source/twin"):
        assert client.prepare(Recipe(f"table://{reference}", seq_len=2, **ALL)).id == cut.id
    assert twin.id != first.id
    cut.recipe.save(tmp_path / "cut.yaml")
    table("source/moving", ROWS[3:])
    moved = client.prepare(Recipe("table://source/moving", seq_len=2, **ALL))
    assert served_rows(moved) == [row[:2] for row in ROWS[3:]]
    client.remove(cut.id)
    assert served_rows(cut) == [row[:2] for row in ROWS[:3]]  # The loader builds it again.
    client.remove(cut.id)
    assert client.prepare(Recipe.load(tmp_path / "cut.yaml")).id == cut.id
    client.remove(first.id)
    assert client.prepare(Recipe.load(tmp_path / "cut.yaml")).cache_hit
    client.remove(cut.id)
    with pytest.raises(NotFound, match=first.id):
        client.prepare(Recipe.load(tmp_path / "cut.yaml"))


def test_another_vocabulary_is_an_error_even_with_the_same_ids(client, table, ending, tmp_path):
    swapped = edited_tokenizer(tmp_path, swap=(7, 8))
    records = [{"input_ids": row} for row in ROWS[:2]]
    ours, theirs = table("source/ours", records), table("source/theirs", records, tokenizer=swapped)
    assert ours.digest == theirs.digest
    client.prepare(Recipe("table://source/ours", tokenizer=ending, **ALL))
    message = "another vocabulary: it differs in 2 tokens, such as 'w7'"
    with pytest.raises(InvalidRequest, match=message):
        client.prepare(Recipe("table://source/theirs", tokenizer=ending, **ALL))
    with pytest.raises(InvalidRequest, match=message):
        client.prepare(Recipe(["table://source/ours", "table://source/theirs"], **ALL))


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("table://source/absent", {}, NotFound, "No table is named 'source/absent'"),
        ("table://" + "0" * 32, {}, NotFound, "cannot be read. There is no table"),
        ("table://../tables", {}, InvalidRequest, "nor the name of a table"),
        (Source("table://source/plain", text="x"), {}, InvalidRequest, "text= does not apply"),
        ("table://source/plain", {"loss_mask": "assistant"}, InvalidRequest, "has no loss mask"),
        (["table://source/plain", Source(rows=["w5"])], {}, InvalidRequest, "tokenizer must be"),
        (Source(rows=["w5"]), {"tokenizer": "table://source/plain"}, InvalidRequest, "only serves"),
    ],
)
def test_mistakes_are_named(client, table, source, options, error, message):
    table("source/plain")
    with pytest.raises(error, match=message):
        client.prepare(Recipe(source, **ALL | options))


def test_the_command_and_a_recipe_file_need_no_tokenizer(client, table, server, tmp_path):
    table("source/plain")
    (tmp_path / "r.yaml").write_text("{source: 'table://source/plain', num_samples: 2, seq_len: 1}")
    expected = client.prepare(Recipe("table://source/plain", num_samples=2, seq_len=1)).id
    flags = ["table://source/plain", "--num-samples", "2", "--seq-len", "1"]
    for words in (flags, [str(tmp_path / "r.yaml")]):
        result = CliRunner().invoke(cli.main, ["prepare", *words, "--server", server.address])
        assert result.stdout == f"{expected}\n", result.output


@pytest.mark.slow
def test_the_shortcut_needs_no_tokenizer(table, server):
    table("source/plain")
    loader = calibfeed.loader("table://source/plain", server=server.address, **ALL)
    assert [batch["input_ids"][0].tolist() for batch in loader] == ROWS
