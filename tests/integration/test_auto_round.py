import json
import re

from harness.checkpoints import PROJECTIONS, saved_tensors
from harness.manual import ROWS, passages, write_corpus, write_jsonl
from harness.models import GPT2, SMOL, XLMR, reference

ENVIRONMENT = "auto-round"


def case(spec, *, tokenizer=SMOL, nsamples=16, seqlen=128, seed=42):
    options = {"tokenizer": tokenizer, "nsamples": nsamples, "seqlen": seqlen, "seed": seed}
    return {"spec": str(spec), **options}


def equal_rows(quantizer, cases):
    """Holds that both tools give the same rows in each case, and returns them."""
    results = quantizer.probe("auto_round_rows.py", json.dumps(cases))
    for asked, rows in zip(cases, results, strict=True):
        assert isinstance(rows["ours"], list), (asked, rows["ours"])
        assert rows["ours"] == rows["theirs"], asked
    return [rows["ours"] for rows in results]


def test_three_seeds_give_auto_rounds_rows_of_c4(quantizer, data_dir):
    source = data_dir / "prose" / "c4_sample.jsonl"
    cases = [case(source, nsamples=32, seqlen=512, seed=seed) for seed in (42, 0, 1234)]
    tables = equal_rows(quantizer, cases)
    assert [len(table) for table in tables] == [32, 32, 32]
    assert tables[0] != tables[1] != tables[2]


def test_options_tokenizers_and_odd_files_give_auto_rounds_rows(quantizer, corpus, tmp_path):
    texts = passages(100, 1500, seed=5)[:60]
    # Its filter looks at the last token alone, so it drops the first kind and keeps the second.
    texts += [" a" * 200] * 10 + [" a" * 120 + " " + texts[0]] * 10
    texts += [text[:520] + " \n\n\t" * 40 for text in texts[:20]] + ["", "  "]
    odd = write_jsonl(tmp_path / "odd.jsonl", [{"body": text} for text in texts])
    (tmp_path / "list.json").write_text(json.dumps(texts))
    (tmp_path / "object.json").write_text(json.dumps(dict(enumerate(texts))))
    cases = [
        case(corpus, tokenizer=GPT2),
        case(corpus, tokenizer=XLMR),
        case(f"{corpus}:num=5"),
        case(f"{corpus}:apply_chat_template"),
        case(f"{corpus}:apply_chat_template=false"),
        case(f"{corpus}:system_prompt=Be brief."),
        case(f"{corpus}:system_prompt="),
        case(odd, nsamples=40),
        case(tmp_path / "list.json", nsamples=40),
        case(tmp_path / "object.json", nsamples=40),
    ]
    tables = equal_rows(quantizer, cases)
    assert [len(table) for table in tables] == [16, 16, 5, 16, 16, 16, 16, 40, 40, 40]


def test_we_differ_where_the_manual_says_that_auto_round_is_wrong(quantizer, tmp_path):
    a, b, c = (write_corpus(tmp_path / f"{seed}.jsonl", seed) for seed in range(3))
    cases = [
        case(f"{a}:num=4,{b},{c}"),
        case(f"{a}:concat=true"),
        case(f"{a}:nun=4"),
        case(a, nsamples=ROWS + 1),
        case(f"{a}:system_prompt=Say x=1"),
        case(f"{a}:system_prompt=Be brief.,{b}:apply_chat_template"),
    ]
    mix, concat, typo, too_few, cut, leaked = quantizer.probe(
        "auto_round_rows.py", json.dumps(cases)
    )

    def saying(words, rows):
        return sum(words in reference(SMOL).decode(row) for row in rows)

    assert (len(mix["theirs"]), len(mix["ours"])) == (13, 16)
    assert re.match(r"\w+Error", concat["theirs"])
    assert [len(row) for row in concat["ours"]] == [128] * 16
    assert len(typo["theirs"]) == 16
    assert typo["ours"].startswith("InvalidRequest")
    assert 0 < len(too_few["theirs"]) <= ROWS
    assert too_few["ours"].startswith("NotEnoughData")
    assert (saying("Say x=1", cut["theirs"]), saying("Say x=1", cut["ours"])) == (0, 16)
    assert (saying("Be brief.", leaked["theirs"]), saying("Be brief.", leaked["ours"])) == (16, 8)


def test_our_loader_gives_the_weights_of_auto_rounds_own_string(quantizer, small_model, data_dir):
    source = data_dir / "prose" / "c4_sample.jsonl"
    weights = quantizer.probe("auto_round_weights.py", small_model, source)
    assert weights["ours without masks"] == weights["its string"]
    assert weights["ours"] == weights["its loader"]
    assert weights["ours"] != weights["other rows"]


def test_the_example_runs(quantizer, small_model, corpus, tmp_path):
    quantizer.example("with_auto_round.py", small_model, corpus, "out")
    assert len(saved_tensors(tmp_path / "out", ".qweight")) == PROJECTIONS
