import gc
import json
import re
import warnings
import weakref
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from calibfeed import InvalidRequest, NotEnoughData, Source, compare
from harness.quality import domain_rows, plain_loop, quantized_head, tiny_model
from harness.words import as_text, served_rows, write_words


class Quantizer:
    """Notes the rows of each call. The call with the number `interrupt_at` is interrupted."""

    def __init__(self, reference, interrupt_at=None):
        self.reference, self.interrupt_at, self.calls = reference, interrupt_at, []

    def __call__(self, loader):
        if len(self.calls) == self.interrupt_at:
            raise KeyboardInterrupt
        self.calls.append([row for batch in loader for row in batch["input_ids"].tolist()])
        return quantized_head(self.reference, loader)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each run ends with a garbage collection, which need not visit all that tests have loaded."""
    tiny_model()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def quantize(reference):
    return Quantizer(reference)


@pytest.fixture
def compared(quantize, reference, held):
    def compared(candidates, **options):
        defaults = {"quantize": quantize, "reference": reference, "data": held}
        return compare(candidates, **defaults | options)

    return compared


def test_the_right_domain_wins_and_other_seeds_of_it_show_no_clear_difference(
    compared, calibration, quantize, reference, client, recipe, files, capsys
):
    data = client.prepare(recipe(files / "held-low.jsonl", seq_len=16))
    recipes = {"high": calibration("high"), "low": calibration("low")}
    recipes["again"] = calibration("low", seed=7)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = compared(recipes, data=data)

    expected, calls = {}, []
    for name, one in recipes.items():
        tables = [client.prepare(replace(one, seed=one.seed + n)) for n in range(3)]
        calls += map(served_rows, tables)
        assert [run.table for run in result.candidates[name].runs] == [t.id for t in tables]
        models = [quantized_head(reference, table.loader()) for table in tables]
        expected[name] = [
            np.concatenate([plain_loop(m, reference, ids) for ids in served_rows(data)])[
                :, 0
            ].mean()
            for m in models
        ]
        assert result.candidates[name].kl.mean == pytest.approx(np.mean(expected[name]), 1e-3)
        assert result.candidates[name].kl.spread == pytest.approx(
            np.std(expected[name], ddof=1), 0.01
        )
    assert quantize.calls == calls
    best, second, last = result.candidates
    assert (result.best, last) == (best, "high")
    gap = np.mean(expected["high"]) - np.mean(expected[best])
    assert result.candidates["high"].difference.kl == pytest.approx(gap, 1e-3)
    verdicts = [re.split(r"\s\s+", line) for line in str(result).splitlines()[1:4]]
    assert [(cells[0], cells[-1]) for cells in verdicts] == [
        *((best, "lowest KL"), (second, "no clear difference"), ("high", "worse"))
    ]
    assert "run 9 of 9 ('again', seed 9): KL" in capsys.readouterr().err


def test_each_source_shows_the_recipe_that_suits_it(compared, calibration):
    result = compared({name: calibration(name) for name in ("low", "high")}, seeds=[5, 1])
    low, high = (result.candidates[name] for name in ("low", "high"))
    assert [run.seed for run in low.runs] == [5, 1]
    assert low.by_source["held-low.jsonl"].mean < high.by_source["held-low.jsonl"].mean
    assert low.by_source["held-high.jsonl"].mean > high.by_source["held-high.jsonl"].mean
    assert re.search(r"^held-high.jsonl +\S+ ± \S+ +\S+ ± \S+$", str(result), re.MULTILINE)


def test_one_seed_shows_no_difference(compared, calibration):
    result = compared({name: calibration(name) for name in ("low", "high")}, seeds=1)
    assert result.candidates["high"].kl.spread is None
    assert "no clear difference" in str(result) and "One seed has no spread" in str(result)


def test_seeds_that_change_no_row_show_no_difference(compared, calibration):
    with pytest.warns(UserWarning, match="same rows for different seeds"):
        result = compared({name: calibration(name, shuffle=False) for name in ("low", "high")})
    assert result.candidates["high"].difference.margin is None
    assert "no clear difference" in str(result)


def test_unfair_candidates_are_named_before_the_first_run(compared, calibration, reference):
    recipes = {"leaky": calibration("held-low", num_samples=12), "few": calibration("low")}
    with pytest.warns(UserWarning) as caught, pytest.raises(KeyboardInterrupt):
        compared(recipes, quantize=Quantizer(reference, interrupt_at=0), seeds=1)
    assert caught[0].filename == __file__
    assert "'leaky' shares up to 12 records with data" in str(caught[0].message)
    with pytest.warns(UserWarning, match="'many' has 256 tokens and 'few' has 128"):
        result = compared(
            {"many": calibration("low", num_samples=16), "few": recipes["few"]}, seeds=1
        )
    assert "! 'many' has 256 tokens" in str(result)


def test_records_are_shared_by_their_files_content_and_position(client, recipe, tmp_path):
    rows = domain_rows("low", 10, lengths=(4, 4))
    first = client.prepare(recipe(write_words(tmp_path / "a/x.jsonl", rows), num_samples=6))
    copy = Source(write_words(tmp_path / "b/copy.jsonl", rows), split="train[4:]")
    namesake = write_words(tmp_path / "b/x.jsonl", domain_rows("high", 10, lengths=(4, 4)))
    others = (recipe([namesake, copy], fit="pack_whole"), recipe(namesake))
    assert [client.diff(first, client.prepare(one))["shared_records"] for one in others] == [2, 0]


def test_a_table_or_its_recorded_recipe_is_a_candidate(compared, recipe, client):
    source = Source(rows=list(map(as_text, domain_rows("low", 30))))
    plain = recipe(source, num_samples=8, shuffle=True)
    table = client.prepare(plain)
    given = {"table": table, "found": client.dataset(table.id), "recorded": table.recipe}
    result = compared(given, seeds=2)
    ids = [table.id, client.prepare(replace(plain, seed=43)).id]
    assert [[run.table for run in one.runs] for one in result.candidates.values()] == [ids] * 3


def test_the_loader_has_the_options_and_one_model_is_held_at_a_time(
    compared, calibration, reference
):
    made = []

    def quantize(loader):
        assert [model() for model in made] == [None] * len(made)
        assert len(loader) == 2
        model = quantized_head(reference, loader)
        model.__dict__["cycle"] = model
        made.append(weakref.ref(model))
        return model

    compared({"low": calibration("low")}, quantize=quantize, batch_size=4)
    assert [model() for model in made] == [None] * 3


@pytest.mark.parametrize(
    ("spoil", "harm"),
    [
        (lambda model: None, "returned the reference itself"),
        (lambda model: model.model.embed_tokens.weight.data[500, 0].add_(1e-3), "weights"),
        (lambda model: model.half(), "weights"),
        (lambda model: model.lm_head.register_forward_hook(lambda *c: c[2].round()), "logits"),
    ],
)
def test_a_quantizer_cannot_spoil_the_reference_unnoticed(
    compared, calibration, reference, tmp_path, spoil, harm
):
    def quantize(loader):
        return reference if spoil(reference) is None else tiny_model(1)

    with pytest.raises(InvalidRequest, match=f"'low', seed 42, quantize .*{harm}.*deepcopy"):
        compared({"low": calibration("low")}, quantize=quantize, runs_file=tmp_path / "runs.json")
    assert json.loads((tmp_path / "runs.json").read_text())["runs"] == []


def test_an_interruption_loses_one_run(compared, calibration, reference, quantize, tmp_path):
    recipes = {name: calibration(name) for name in ("low", "high")}
    path = tmp_path / "runs.json"
    with pytest.raises(KeyboardInterrupt):
        compared(recipes, quantize=Quantizer(reference, interrupt_at=3), seeds=2, runs_file=path)
    resumed = compared(recipes, reference=tiny_model(0), seeds=2, runs_file=path)
    assert len(quantize.calls) == 1
    assert resumed == compared(recipes, seeds=2)
    assert json.loads(path.read_text())["format_version"] == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.cuda
def test_runs_on_a_cpu_are_reused_on_a_gpu(compared, calibration, reference, quantize, tmp_path):
    recipes, options = {"low": calibration("low")}, {"seeds": 2, "runs_file": tmp_path / "runs"}
    on_cpu = compared(recipes, **options)
    assert compared(recipes, reference=reference.cuda(), device="cuda", **options) == on_cpu
    assert len(quantize.calls) == 2


def test_a_run_is_reused_only_for_the_same_table_data_loader_and_reference(
    compared, calibration, quantize, client, tmp_path
):
    def runs_made(recipe=None, **changes):
        quantize.calls.clear()
        compared({"a": recipe or calibration("low")}, seeds=1, runs_file=tmp_path / "r", **changes)
        return len(quantize.calls)

    nudged, one, two = tiny_model(0), tiny_model(1), tiny_model(2)
    nudged.model.embed_tokens.weight.data[500, 0] += 1e-3
    assert runs_made() == 1
    assert runs_made(calibration("high")) == 1
    assert runs_made(calibration("low", seed=1)) == 1
    assert runs_made(data=client.prepare(calibration("held-low"))) == 1
    assert runs_made(batch_size=2) == 1
    assert runs_made(reference=nudged) == 1
    assert runs_made(reference=tiny_model(0, hidden_act="relu")) == 1
    assert runs_made(reference=lambda ids: one(ids)) == 1
    assert runs_made(reference=lambda ids: two(ids)) == 1
    assert runs_made(device=torch.device("cpu")) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"runs": []}', "not a file of runs"),
        (b"\xff\x00notes", "not a file of runs"),
        (b'{"kind": "calibfeed runs", "format_version": 1, "runs": [{', "not a file of runs"),
        (b'{"kind": "calibfeed runs", "format_version": 2}', "format version 2.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(
    compared, calibration, tmp_path, content, message
):
    (tmp_path / "runs.json").write_bytes(content)
    with pytest.raises(InvalidRequest, match=message):
        compared({"low": calibration("low")}, runs_file=tmp_path / "runs.json")
    assert (tmp_path / "runs.json").read_bytes() == content


def test_mistakes_are_named_before_the_first_run(compared, calibration, quantize, tmp_path):
    low = {"low": calibration("low")}
    for candidates, options, message in [
        ([calibration("low")], {}, "a dict of names and recipes"),
        ({"low": "low.jsonl"}, {}, "'low' must be a Recipe"),
        (low, {"seeds": 0}, "at least 1"),
        (low, {"seeds": [1, 1]}, "different seeds"),
        (low, {"seed": 3}, "Did you mean 'seeds'"),
        (low, {"quantize": None}, "quantize must be a function"),
        (low, {"runs_file": tmp_path / "missing/runs.json"}, "does not exist"),
        (low, {"quantize": lambda loader: None}, "What quantize returned for 'low', seed 42"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            compared(candidates, **options)
    with pytest.raises(NotEnoughData, match="The candidate 'large'"):
        compared(low | {"large": calibration("low", num_samples=999)})
    assert quantize.calls == []


def test_the_result_is_saved_as_json_and_as_a_page_whose_names_stay_text(
    compared, calibration, tmp_path
):
    name = "<script>alert(1)</script>\x1b[2J"
    result = compared({name: calibration("low"), "高": calibration("high")}, seeds=2)
    assert "\x1b" not in str(result)
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text())
    assert (saved["format_version"], saved["best"]) == (1, name)
    assert saved["candidates"]["高"]["difference"]["kl"] == result.candidates["高"].difference.kl
    with pytest.raises(InvalidRequest, match="exists"):
        result.save(tmp_path / "result.json")

    result.save(tmp_path / "result.html")
    page = (tmp_path / "result.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert len(plots) == 3
    end = float(plots[0].findall("text")[-1].text)
    drawn = [float(dot.get("cx")[:-1]) / 100 * end for dot in plots[0].iter("circle")]
    kl = [run.evaluation.kl for one in result.candidates.values() for run in one.runs]
    assert drawn == pytest.approx(kl, abs=end / 1e4) and max(kl) <= end


def test_a_finding_is_said_once_for_all_seeds(compared, recipe, client, caplog):
    source = Source(rows=[as_text([token] * 60) for token in range(10, 30)])
    result = compared({"cut": recipe(source, num_samples=8, shuffle=True)})
    table = client.dataset(result.candidates["cut"].runs[0].table)
    assert 0 < len(table.report["findings"]) == len(caplog.messages)
