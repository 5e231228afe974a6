"""Names and tags, through the clients and the command line."""

import asyncio
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import calibfeed
from calibfeed import InvalidRequest, LimitExceeded, NotFound, Recipe, Source, Unauthorized, cli
from harness.server import Server
from harness.words import as_text, served_rows, word_rows, write_words

ROWS = word_rows(700, 6)


@pytest.fixture(scope="module")
def own(tmp_path_factory, private_environment):
    """A server on which `gc` disturbs no other module."""
    server = Server(tmp_path_factory.mktemp("names")).start()
    yield server
    server.stop()


@pytest.fixture
def client(own):
    with calibfeed.Client(own.address) as client:
        yield client
        for table in client.datasets():
            client.remove(table.id)


@pytest.fixture
def first(recipe):
    """The recipe of the first so many of `ROWS`."""
    return lambda count, **more: recipe(Source(rows=map(as_text, ROWS)), num_samples=count, **more)


@pytest.fixture
def run(client, own, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_words(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "words").symlink_to(words)

    def run(line, status=0):
        arguments = [*shlex.split(line), "--server", own.address]
        result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout if status == 0 else result.stderr

    return run


def test_a_name_and_tags_are_no_part_of_the_id(client, first):
    plain = client.prepare(first(3))
    named = client.prepare(first(3), name="support/v3", tags={"owner": "ops"})
    assert (plain.names, plain.tags, named.id, named.cache_hit) == ([], {}, plain.id, True)
    for table in (named, client.dataset("support/v3"), client.prepare(first(3))):
        assert (table.id, table.names, table.tags) == (plain.id, ["support/v3"], {"owner": "ops"})


@pytest.mark.parametrize(
    "name", ["", "beef", "2024", "a" * 32, "CAFE", "a b", "../x", "x//y", "x/", "-x", "é", "x\n", 7]
)
def test_a_misspelt_name_costs_no_build(client, first, name):
    with pytest.raises(InvalidRequest, match="cannot be the name of a table"):
        client.prepare(first(1), name=name)
    assert client.datasets() == []


@pytest.mark.parametrize(
    "tags", [["a"], {"a": 1}, {"a b": "c"}, {"a": "\x1b[2J"}, {"a": "x" * 257}]
)
def test_a_wrong_tag_costs_no_build(client, first, tags):
    with pytest.raises(InvalidRequest, match="tag"):
        client.prepare(first(1), tags=tags)
    assert client.datasets() == []


def test_a_taken_name_moves_only_if_asked_and_the_build_is_kept(client, first):
    old = client.prepare(first(2), name="latest")
    with pytest.raises(InvalidRequest, match=f"belongs to another table, {old.id}.*move=True"):
        client.prepare(first(3), name="latest", tags={"new": "yes"})
    assert client.dataset("latest").id == old.id
    assert client.datasets(tags={"new": None}) == []
    new = client.prepare(first(3), name="latest", move=True)
    assert (new.cache_hit, client.dataset("latest").id) == (True, new.id)
    assert client.dataset(old.id).names == []


def test_many_ranks_name_one_table_at_once(client, first):
    with ThreadPoolExecutor(12) as ranks:
        tables = list(ranks.map(lambda _: client.prepare(first(4), name="job"), range(12)))
    assert {(table.id, *table.names) for table in tables} == {(client.dataset("job").id, "job")}


def test_a_loader_its_state_and_its_rebuild_stay_on_their_table(client, first, recipe):
    client.prepare(first(4), name="current")
    client.prepare(first(2), name="seen")
    loader = client.dataset("current").numpy(prefetch=0)
    rest = client.prepare(first(2, exclude=["seen"]))
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    other = client.prepare(recipe(Source(rows=["w5", "w6", "w7", "w8"])), name="current", move=True)
    assert [batch["input_ids"][0].tolist() for batch in batches] == ROWS[1:4]
    loader.load_state_dict(state)
    assert [batch["input_ids"][0].tolist() for batch in loader] == ROWS[1:4]
    with pytest.raises(InvalidRequest):
        client.dataset("current").numpy(prefetch=0).load_state_dict(state)
    client.name(other, "seen", move=True)
    client.remove(rest.id)
    assert served_rows(rest) == ROWS[2:4]


def test_a_name_works_wherever_an_id_does(client, first, run, tmp_path):
    two = client.prepare(first(2), name="team/two")
    client.prepare(first(4), name="team/four")
    rest = client.prepare(first(2, exclude="team/two"))
    assert rest.id == client.prepare(first(2, exclude=[two])).id
    assert (served_rows(rest), rest.recipe.exclude) == (ROWS[2:4], (two.id,))
    assert served_rows(client.dataset("team/two").holdout(1, exclude=["team/four"])) == ROWS[4:5]
    assert client.diff("team/two", "team/four")["unseen"] == 0.5
    assert client.pin("team/two").id == client.pin(two).id == two.id
    (tmp_path / "r.yaml").write_text(
        "{source: a.jsonl, tokenizer: words, num_samples: 1, shuffle: false, exclude: [team/four]}"
    )
    assert served_rows(client.prepare(Recipe.load(tmp_path / "r.yaml"))) == ROWS[4:5]
    for line in ("show team/two", "plan team/two", "export team/two o.jsonl", "pin team/two"):
        assert json.loads(run(f"{line} --json"))["id"] == two.id
    assert json.loads(run("diff team/two team/four --json"))["unseen"] == 0.5
    assert "No table is named 'team/tow'" in run("show team/tow", status=3)


def test_a_named_table_outlives_gc_and_rm_says_which_names_it_takes(client, first, run):
    kept = client.prepare(first(2), name="one")
    dropped = client.prepare(first(3), tags={"owner": "ops"})
    client.name("one", "two")
    assert client.gc(max_bytes=0).dataset_ids == (dropped.id,)
    assert client.prepare(first(3)).tags == {}
    assert run("rm one two") == f"Removed {kept.id}, and its names one, two.\n"
    assert client.prepare(first(2)).names == []
    client.name(kept, "again")
    removed = client.remove(kept.id[:8])
    assert (removed, removed.names) == (kept.id, ["again"])


def test_a_name_whose_table_was_lost_is_kept_for_its_rebuild_or_for_rm(client, first, own):
    for mend in (lambda: client.prepare(first(2), name="x").id, lambda: client.remove("x")):
        table = client.prepare(first(2), name="x")
        (own.cache_dir / "tables" / table.id).rename(own.cache_dir / "tmp" / f"lost-{id(mend)}")
        with pytest.raises(NotFound, match=table.id):
            client.dataset("x")
        assert mend() == table.id
    assert client.prepare(first(3), name="x").names == ["x"]


def test_the_commands_name_tag_filter_and_show(run):
    prepare = "prepare a.jsonl --tokenizer words --num-samples 2"
    one = run(f"{prepare} --name v1 --tag owner=ops --tag 'note=a b=c'").strip()
    other = run(f"{prepare} --seed 7 --fit pack_whole --seq-len 3 --dedupe --text text").strip()
    assert "--move" in run(f"name {other} v1", status=2)
    assert run(f"name {other[:8]} v2") == f"v2 is {other}.\n"
    run("name v1 best")
    run("name v2 best --move")
    assert run("tag v2 owner=lab stage=x") == f"{other} has owner=lab stage=x.\n"
    assert run("tag v2 --remove stage") == f"{other} has owner=lab.\n"
    listed = run("ls")
    assert re.search(rf"^{one} .* truncate +42 +v1 .* 'note=a b=c' owner=ops$", listed, re.M)
    assert re.search(rf"^{other} .* pack_whole +7 +best,v2 ", listed, re.M)
    for flags, ids in {
        "owner": {one, other},
        "owner=ops": {one},
        "owner=lab --tag note": set(),
    }.items():
        assert {table["id"] for table in json.loads(run(f"ls --json --tag {flags}"))} == ids
    shown = run("show best")
    assert "Names: best, v2\nTags: owner=lab\n" in shown
    assert (
        "num_samples=2, seq_len=3, fit='pack_whole', shuffle=True, seed=7, dedupe=True\n" in shown
    )
    assert "options: text='text'" in shown
    assert run("name --remove best") == f"Removed the name best from {other}.\n"
    assert "No table is named" in run("name --remove best", status=3)
    assert "KEY=VALUE" in run("tag v1 owner", status=2)
    assert "TABLE and NAME" in run("name v1", status=2)


def test_the_asynchronous_client_does_the_same(client, own, first):
    async def calls():
        async with calibfeed.AsyncClient(own.address) as client:
            table = await client.prepare(first(2), name="a/1", tags={"k": "v"})
            assert (await client.name(table, "a/2")).names == ["a/1", "a/2"]
            assert (await client.tag("a/2", {"k": None, "m": ""})).tags == {"m": ""}
            assert await client.remove_name("a/1") == table.id
            assert [each.names for each in await client.datasets(tags={"m": ""})] == [["a/2"]]
            assert (await client.remove("a/2")).names == ["a/2"]

    asyncio.run(calls())


def test_another_server_on_the_folder_has_the_names_with_its_own_token_and_limit(
    client, own, first, start_server
):
    one, other = client.prepare(first(2), name="one"), client.prepare(first(3))
    limit = 2 * one.size_bytes  # Less than two tables with their manifests.
    later = start_server(cache_dir=own.cache_dir, admin_token="boss", max_named_bytes=limit)
    user, admin = (calibfeed.Client(later.address, auth_token=token) for token in (None, "boss"))
    assert user.dataset("one").id == one.id
    with pytest.raises(LimitExceeded, match="--max-named-bytes"):
        user.name(other, "two")
    for change in (lambda: user.name(other, "one", move=True), lambda: user.remove_name("one")):
        with pytest.raises(Unauthorized, match="admin token"):
            change()
    assert admin.name(other, "one", move=True).names == ["one"]  # It frees as much as it takes.
    assert user.name("one", "alias").names == ["alias", "one"]
    assert admin.remove_name("one") == other.id
