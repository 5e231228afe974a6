import json
import random
import shutil

import pytest

from calibfeed import CalibfeedError, InvalidRequest, NotFound, Recipe, Source
from calibfeed.prepare.listing import Listing
from calibfeed.prepare.paths import data_files, local_path
from calibfeed.recipe_files.storage import is_recipe_file
from harness.words import as_text, served_rows, word_rows, word_tokenizer, write_words

TEXT = """\
# The main set.
sources:
  - c4
  - {path: org/set, text: "{q} é {a}", weight: 1e-1}
tokenizer: org/model
seq_len: 64
"""


@pytest.mark.parametrize("name", ["recipe.yaml", "recipe.json"])
def test_a_saved_recipe_loads_as_it_was(tmp_path, name):
    sources = [
        Source("org/set", split="train[:5%]", revision="1234567", column_names=["no", "on"]),
        Source(rows=["\x1b é", {"text": "b"}], as_chat=True),
    ]
    options = {"num_samples": None, "template_kwargs": {"z": 1e-5, "a": False}, "shuffle": False}
    recipe = Recipe(sources, tokenizer="org/model", chat_template="{{ x }}\n\n ", **options)
    recipe.save(tmp_path / name)
    assert Recipe.load(tmp_path / name) == recipe
    assert is_recipe_file(str(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_loads_as_people_save_it(tmp_path, encoding):
    (tmp_path / "r.yml").write_text(TEXT, encoding=encoding, newline="\r\n")
    sources = [Source("c4"), Source("org/set", text="{q} é {a}", weight=0.1)]
    assert Recipe.load(tmp_path / "r.yml") == Recipe(sources, tokenizer="org/model", seq_len=64)


def test_relative_paths_start_at_the_file(client, tmp_path, monkeypatch):
    rows = word_rows(1000, 2)
    write_words(tmp_path / "job" / "data" / "a.jsonl", rows)
    word_tokenizer(tmp_path / "job" / "words")
    (tmp_path / "job" / "r.yaml").write_text(
        "source: data\ntokenizer: words\nnum_samples: 2\nshuffle: false"
    )
    write_words(tmp_path / "data" / "a.jsonl", word_rows(1010, 2))
    monkeypatch.chdir(tmp_path)
    Recipe.load("job/r.yaml").save("moved.yaml")
    assert "./job/data" in (tmp_path / "moved.yaml").read_text()
    for name in ("job/r.yaml", "moved.yaml"):
        assert served_rows(client.prepare(Recipe.load(name))) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "format_version: 2\nnew_option: 1", "format version 2.*Upgrade"),
        (TEXT + "seq_len: 32", "'seq_len' is set twice"),
        (TEXT + "num_sample: 3", "Did you mean 'num_samples'"),
        (TEXT.replace("weight", "wieght"), "Did you mean 'weight'"),
        (TEXT + "fit: [", "(?s)not valid YAML.*line 7"),
        (TEXT + "fit: !!python/name:os.getcwd", "not valid YAML"),
        (TEXT + "recorded: {id: 3}", "'recorded' section"),
        ("sources: c4", "needs a tokenizer"),
        ("", "mapping"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InvalidRequest, match=message) as raised:
        Recipe.load(tmp_path / "r.yaml")
    assert "r.yaml" in str(raised.value)


@pytest.mark.parametrize(
    "data", [[{"tokenizer": "a"}], {"source": "wiki", "data": [{"text": "a"}]}]
)
def test_json_data_is_not_taken_for_a_recipe(tmp_path, data):
    (tmp_path / "data.json").write_text(json.dumps(data))
    assert not is_recipe_file(str(tmp_path / "data.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_recipe_of_only_tables_needs_no_tokenizer(tmp_path, encoding):
    (path := tmp_path / "r.json").write_text('{"sources": [{"path": "table://base"}]}', encoding)
    assert is_recipe_file(str(path))
    assert Recipe.load(path) == Recipe([Source("table://base")], tokenizer="table://base")
    path.write_text('{"sources": ["table://base"],}', encoding)
    assert is_recipe_file(str(path))  # So its stray comma is reported as a recipe's.


@pytest.mark.parametrize(
    ("text", "is_recipe"),
    [
        ('{"source": "table://base", "text": "a"}\n' * 2, False),
        ('{"source": "table://base", "text": "a"}', False),
        ('{"source": "web", "chat_template": "table://base"}', False),
        (json.dumps({"chat_template": "x" * 5000, "source": "table://base"}), True),
    ],
    ids=["lines", "one record", "another key", "late"],
)
def test_a_table_s_address_makes_a_recipe_only_as_a_recipe_s_source(tmp_path, text, is_recipe):
    (tmp_path / "a.json").write_text(text)
    assert is_recipe_file(str(tmp_path / "a.json")) == is_recipe


def test_any_file_gives_a_recipe_or_a_typed_error(tmp_path):
    pieces = [
        *':-[]{}\n\t"&*!?|\0~',
        "  ",
        "rows: ",
        "path: ",
        "null",
        "2024-13-45",
        "!!int ",
        "<<: ",
    ]
    chance, outcomes = random.Random(11), set()
    for _ in range(400):
        text = list(TEXT)
        for _ in range(chance.randrange(1, 4)):
            start = chance.randrange(len(text))
            text[start : start + chance.randrange(6)] = chance.choice(pieces)
        (tmp_path / "r.yaml").write_text("".join(text), encoding="utf-8")
        try:
            outcomes.add(type(Recipe.load(tmp_path / "r.yaml")))
        except InvalidRequest as error:
            outcomes.add(type(error))
    assert outcomes == {Recipe, InvalidRequest}


def test_any_source_string_gives_files_a_name_or_a_typed_error(tmp_path, monkeypatch):
    monkeypatch.chdir(write_words(tmp_path / "a.jsonl", [[2]]).parent)
    pieces = [*"a*?[]!:@% \\\0\ud800\udce9é", "a/", "a.jsonl", "://", "x" * 300, "**"]
    chance, outcomes = random.Random(3), set()
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(1, 5)))
        try:
            path = local_path(text)
            outcomes.add(type(path and data_files(path)))
        except CalibfeedError as error:
            outcomes.add(type(error))
    assert outcomes == {Listing, type(None), InvalidRequest, NotFound}


class TestTheResolvedRecipe:
    def test_it_rebuilds_the_same_table_or_names_the_changed_files(self, client, recipe, tmp_path):
        for name, first in (("a", 1020), ("b", 1030)):
            write_words(tmp_path / "set" / f"{name}.jsonl", word_rows(first, 2))
        dataset = client.prepare(recipe(tmp_path / "set"))
        dataset.recipe.save(tmp_path / "kept.yaml")
        client.remove(dataset.id)
        assert client.prepare(Recipe.load(tmp_path / "kept.yaml")).digest == dataset.digest
        write_words(tmp_path / "set" / "b.jsonl", word_rows(1040, 2))
        write_words(tmp_path / "set" / "c.jsonl", word_rows(1050, 2))
        with pytest.raises(
            InvalidRequest, match=r": b.jsonl in \S+ has changed; c.jsonl in \S+ is new"
        ):
            client.prepare(Recipe.load(tmp_path / "kept.yaml"))

    def test_it_names_a_changed_tokenizer_and_option(self, client, recipe, tmp_path):
        folder = word_tokenizer(tmp_path / "words")
        path, kept = write_words(tmp_path / "a.jsonl", word_rows(1060, 2)), tmp_path / "kept.yaml"
        client.prepare(recipe(path, tokenizer=folder)).recipe.save(kept)
        backend = folder / "tokenizer.json"
        backend.write_text(backend.read_text().replace('"w7"', '"seven"'))
        kept.write_text(kept.read_text().replace("seq_len: 8", "seq_len: 9", 1))
        with pytest.raises(InvalidRequest, match=r"tokenizer.*has changed; seq_len was 8 and is 9"):
            client.prepare(Recipe.load(kept))

    def test_what_is_gone_is_found_by_its_digest(self, server, client, recipe, tmp_path):
        folder = word_tokenizer(tmp_path / "job" / "words")
        sources = [Source(rows=[as_text(row)]) for row in word_rows(1070, 2)]
        sources.append(write_words(tmp_path / "job" / "a.jsonl", word_rows(1080, 2)))
        dataset = client.prepare(recipe(sources, tokenizer=folder))
        dataset.recipe.save(tmp_path / "kept.json")
        shutil.rmtree(tmp_path / "job")
        assert client.prepare(Recipe.load(tmp_path / "kept.json")).id == dataset.id
        client.remove(dataset.id)
        digest = dataset.manifest["recipe"]["sources"][2]["files"][0]["digest"]
        (server.cache_dir / "uploads" / digest).unlink()
        with pytest.raises(NotFound, match=r"a\.jsonl.*neither on this machine nor on the server"):
            client.prepare(Recipe.load(tmp_path / "kept.json"))


def test_all_rows_may_be_asked_for_as_on_the_command_line(tmp_path):
    (tmp_path / "r.yml").write_text("source: c4\ntokenizer: org/model\nnum_samples: all\n")
    assert Recipe.load(tmp_path / "r.yml").num_samples is None
