"""`compat="gptq"` and `join=`, beside plain loops over the same records."""

import gzip
import json
import random
from dataclasses import replace

import pytest

import calibfeed
from calibfeed import InvalidRequest, NotEnoughData, Recipe, Source
from harness.hub import Hub, card, parquet_bytes
from harness.models import GPT2, XLMR, reference
from harness.programs import ROOT
from harness.tables import BOS, EOS, build, turns, word_ids, word_tokenizer, words
from harness.words import served_rows


def wikitext(texts, tokenizer, count, length, seed, between="\n\n"):
    rng, ids = random.Random(seed), tokenizer(between.join(texts)).input_ids
    starts = [rng.randint(0, len(ids) - length - 1) for _ in range(count)]
    return [ids[start : start + length] for start in starts]


def c4(texts, tokenizer, count, length, seed):
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        ids = tokenizer(texts[rng.randint(0, len(texts) - 1)]).input_ids
        if len(ids) > length:
            start = rng.randint(0, len(ids) - length - 1)
            rows.append(ids[start : start + length])
    return rows


def made_up_texts():
    rng = random.Random(0)
    return [rng.choice(["", " \n", f" = {words(rng.randrange(12), n)} = \n"]) for n in range(200)]


@pytest.mark.parametrize("name", [GPT2, XLMR])
@pytest.mark.parametrize("between", [None, "\n\n", " "])
def test_the_rows_are_the_papers(server, name, between):
    texts = made_up_texts()
    source = Source(rows=[{"text": text} for text in texts], join=between)
    recipe = Recipe(source, tokenizer=name, compat="gptq", num_samples=300, seq_len=16, seed=3)
    table = calibfeed.Client(server.address).prepare(recipe)
    options = (texts, reference(name), 300, 16, 3)
    assert served_rows(table) == (wikitext(*options, between) if between else c4(*options))
    assert table.report["tokens_cut"] >= 0


@pytest.mark.slow
def test_the_example_recipes_give_the_papers_sets_of_real_text(start_server, data_dir, tmp_path):
    lines = (data_dir / "prose/wikitext2_test.raw").read_text().splitlines(keepends=True)
    paragraphs = [line if line.strip() else "" for line in lines]  # As the Hub's copy has them.
    pages = (data_dir / "prose/c4_sample.jsonl").read_bytes()
    texts = [json.loads(line)["text"] for line in pages.splitlines()]
    (tokenizer := reference(GPT2)).save_pretrained(tmp_path / "gpt2")
    files = [{"split": "train", "path": "raw/train-*"}]
    with Hub() as hub:
        wiki = {"raw/train-0.parquet": parquet_bytes([{"text": text} for text in paragraphs])}
        about = card({"config_name": "wikitext-2-raw-v1", "data_files": files})
        hub.publish("Salesforce/wikitext", {"README.md": about, **wiki})
        about = card(
            {"config_name": "en", "data_files": [{"split": "train", "path": "en/c4-train*"}]}
        )
        shards = {"en/c4-train.00000-of-01024.json.gz": gzip.compress(pages)}
        shards["en/c4-train.00001-of-01024.json.gz"] = gzip.compress(b'{"text": "Not read."}')
        hub.publish("allenai/c4", {"README.md": about, **shards})
        client = calibfeed.Client(start_server(env=hub.environment(tmp_path / "hf")).address)
        for name, loop, records in (("wikitext2", wikitext, paragraphs), ("c4", c4, texts)):
            recipe = Recipe.load(ROOT / "examples" / f"gptq_{name}.yaml")
            table = client.prepare(replace(recipe, tokenizer=tmp_path / "gpt2"))
            assert served_rows(table) == loop(records, tokenizer, 128, 2048, 0)


@pytest.mark.parametrize("between", [None, " "])
def test_drawing_ends_if_nothing_is_long_enough(server, between):
    source = Source(rows=["One.", "Two."], join=between)
    recipe = Recipe(source, tokenizer=GPT2, compat="gptq", num_samples=2, seq_len=4)
    with pytest.raises(NotEnoughData, match=r"gives 0 rows of the 2.*too_short.*Lower seq_len"):
        calibfeed.Client(server.address).prepare(recipe)


RECORDS = [words(3, 3 * n) for n in range(11)]


def test_joined_windows_do_not_overlap_and_each_has_its_special_tokens():
    options = {"source": {"join": " "}, "fit": "window", "seq_len": 7}
    tokenizer = word_tokenizer(bos=True, eos=True)
    in_order = build(RECORDS, tokenizer, shuffle=False, **options)
    assert in_order.rows == [[BOS, *word_ids(5, 5 * n), EOS] for n in range(6)]
    assert (in_order.report["rows_kept"], in_order.report["tokens_cut"]) == (1, 3)
    assert in_order.report["sources"][0]["notes"] == ["join= made one record of 11."]
    shuffled = build(RECORDS, tokenizer, **options).rows
    assert sorted(shuffled) == in_order.rows != shuffled
    assert build(RECORDS, tokenizer, num_samples=2, skip=1, **options).rows == shuffled[1:3]


def test_a_joined_text_is_packed_with_no_eos_between_its_records():
    table = build(RECORDS, word_tokenizer(), source={"join": " "}, fit="pack", seq_len=17)
    assert table.rows == [word_ids(17), [*word_ids(16, 17), EOS]]


def test_records_that_are_not_joined_are_counted():
    records = [{"text": text, "n": n} for n, text in enumerate(RECORDS)]
    records.append({"messages": turns("w1", "w2"), "n": 0})
    options = {"source": {"join": " ", "filters": ["n<4"]}, "fit": "window", "seq_len": 12}
    with pytest.raises(InvalidRequest, match="line 12: join= takes plain text"):
        build(records, word_tokenizer(), **options)
    table = build(records, word_tokenizer(), on_bad_row="skip", **options)
    assert (table.rows, table.report["dropped"]) == ([word_ids(12)], {"filtered": 7, "bad_row": 1})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"join": ""}, {}, "fit must be 'window' or 'pack'"),
        ({"join": " "}, {"fit": "pack", "compat": "auto-round"}, "compat= cannot apply"),
        ({}, {"compat": "gptq", "num_samples": None}, "needs num_samples"),
        ({}, {"compat": "gptq", "fit": "pack"}, "cuts its own windows"),
        ({}, {"compat": "gptq", "dedupe": True}, "keeps every row"),
    ],
)
def test_options_that_cannot_go_together(source, options, message):
    with pytest.raises(InvalidRequest, match=message):
        Recipe(Source("a.jsonl", **source), tokenizer=GPT2, **options)
