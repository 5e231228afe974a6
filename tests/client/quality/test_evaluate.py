import json
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import calibfeed
from calibfeed import InvalidRequest, Source, evaluate
from calibfeed.quality.divergence import token_scores
from calibfeed.quality.held_out import distinct_names
from harness import media
from harness.commands import run
from harness.quality import domain_rows, plain_loop, tiny_model
from harness.words import as_text


def assert_scores(score, rows):
    """`rows` holds what `plain_loop` gave for each row."""
    kl, agreed, loss, reference_loss = np.concatenate(rows).T
    assert (score.rows, score.tokens) == (len(rows), len(kl))
    assert score.kl == pytest.approx(kl.mean(), rel=1e-4)
    assert score.top1 == pytest.approx(agreed.mean())
    assert score.perplexity == pytest.approx(math.exp(loss.mean()), rel=1e-4)
    assert score.reference_perplexity == pytest.approx(math.exp(reference_loss.mean()), rel=1e-4)
    expected = {share: np.quantile(kl, share) for share in (0.9, 0.99, 0.999, 1)}
    assert score.kl_quantiles == pytest.approx(expected, rel=1e-3)


def texts(rows):
    return Source(rows=list(map(as_text, rows)))


def test_scores_are_those_of_a_plain_loop_in_all_and_for_two_sources_of_one_name(
    client, recipe, reference
):
    model = tiny_model(0)
    model.lm_head.weight.data = (model.lm_head.weight.data * 10).round() / 10
    parts = [domain_rows("low", 5, lengths=(2, 8)), domain_rows("high", 3, lengths=(2, 8))]
    data = client.prepare(recipe([texts([*parts[0], [7]]), texts(parts[1])]))
    result = evaluate(model, reference=reference, data=data)
    low, high = ([plain_loop(model, reference, ids) for ids in part] for part in parts)
    assert_scores(result, low + high)
    assert 0 < result.top1 < 1
    assert list(result.by_source) == ["rows #0", "rows #1"]
    assert_scores(result.by_source["rows #0"], low)
    assert_scores(result.by_source["rows #1"], high)
    assert [line[:7].strip() for line in str(result).splitlines()] == [
        *("Source", "all", "rows #0", "rows #1")
    ]
    assert json.loads(result.to_json())["by_source"]["rows #1"]["rows"] == 3


def test_with_rows_of_one_length_the_standard_error_is_the_textbooks(
    client, recipe, reference, other
):
    rows = domain_rows("low", 6, lengths=(8, 8))
    result = evaluate(other, reference=reference, data=client.prepare(recipe(texts(rows))))
    means = np.array([plain_loop(other, reference, ids).mean(axis=0) for ids in rows])
    kl, _, loss, _ = means.std(axis=0, ddof=1) / math.sqrt(6)
    assert result.kl_stderr == pytest.approx(kl, rel=1e-3)
    assert result.perplexity_stderr == pytest.approx(result.perplexity * loss, rel=1e-3)


def test_a_recipe_of_one_row_is_prepared_and_has_no_standard_error(
    server, recipe, reference, monkeypatch
):
    monkeypatch.setenv("CALIBFEED_SERVER", server.address)
    result = evaluate(reference, reference=reference, data=recipe(texts([[2, 3, 4]])))
    assert (result.tokens, result.kl, result.top1, result.kl_stderr) == (2, 0, 1, None)


def test_a_loss_mask_marks_the_tokens_that_are_predicted(client, recipe, reference, other):
    rows = domain_rows("low", 2, lengths=(5, 5))
    masks = [[1, 0, 0, 1, 1], [0, 1, 0, 0, 0]]
    records = [{"input_ids": ids, "loss_mask": m} for ids, m in zip(rows, masks, strict=True)]
    data = client.prepare(recipe(Source(rows=records), loss_mask="assistant"))
    result = evaluate(other, reference=reference, data=data)
    assert result.tokens == 3
    assert_scores(result, [plain_loop(other, reference, *r.values()) for r in records])


def test_packed_records_do_not_see_each_other(client, recipe, reference, other):
    rows = domain_rows("low", 4, lengths=(4, 4))
    data = client.prepare(recipe(texts(rows), fit="pack_whole"))
    alone = [plain_loop(other, reference, ids) for ids in rows]
    packed = [np.concatenate(alone[:2]), np.concatenate(alone[2:])]
    assert_scores(evaluate(other, reference=reference, data=data), packed)


@pytest.mark.parametrize("left", [True, False])
def test_padding_is_left_out_but_a_pad_token_in_the_text_is_not(
    client, recipe, reference, other, left
):
    rows, step = [[5, 0, 6], [7, 8, 9, 2, 3]], -1 if left else 1
    records = [
        {
            "input_ids": (ids[::step] + [0] * (6 - len(ids)))[::step],
            "attention_mask": ([1] * len(ids) + [0] * (6 - len(ids)))[::step],
        }
        for ids in rows
    ]
    result = evaluate(other, reference=reference, data=client.prepare(recipe(Source(rows=records))))
    assert_scores(result, [plain_loop(other, reference, ids) for ids in rows])


class Wrapped(torch.nn.Module):
    def __init__(self, model, output):
        super().__init__()
        self.model, self.output = model, output

    def forward(self, x):
        return self.output(self.model(x).logits)


def test_any_kind_of_model_and_of_output_gives_the_same_scores(held, reference, other):
    outputs = [
        lambda logits: logits,
        lambda logits: (logits, None),
        lambda logits: (logits.mean(), logits),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
    ]
    models = [Wrapped(other, output) for output in outputs]
    models += [lambda **inputs: other(**inputs), lambda input_ids, attention_mask: other(input_ids)]
    expected = evaluate(other, reference=reference, data=held)
    assert [evaluate(m, reference=reference, data=held) for m in models] == [expected] * 7


def test_a_model_in_bfloat16_is_scored_in_float32(held, reference):
    model = tiny_model(0).bfloat16()
    rows = [plain_loop(model, reference, row.input_ids) for row in held.rows()]
    expected = np.concatenate(rows)[:, 0].mean()
    assert 0 < expected < 1e-3
    assert evaluate(model, reference=reference, data=held).kl == pytest.approx(expected, rel=0.01)


@pytest.mark.cuda
def test_the_models_may_be_on_different_devices(held, reference, other):
    expected = pytest.approx(evaluate(other, reference=reference, data=held).kl, rel=1e-3)
    assert evaluate(other.cuda(), reference=reference, data=held).kl == expected
    assert evaluate(other.cpu(), reference=reference.cuda(), data=held).kl == expected


@pytest.mark.cuda
def test_a_model_that_is_offloaded_from_a_gpu_is_scored(held, reference, other):
    from accelerate import cpu_offload

    expected = pytest.approx(evaluate(other, reference=reference, data=held).kl, rel=1e-3)
    assert evaluate(cpu_offload(other, "cuda"), reference=reference, data=held).kl == expected


def test_an_offloaded_model_is_scored(held, reference, other):
    from accelerate import cpu_offload

    expected = evaluate(other, reference=reference, data=held)
    assert next(cpu_offload(other, "cpu").parameters()).is_meta
    assert evaluate(other, reference=reference, data=held) == expected


def test_dropout_is_off_and_each_module_gets_its_mode_back_even_after_an_error(held, reference):
    model = tiny_model(0, attention_dropout=0.5).train()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    assert evaluate(model, reference=reference, data=held).kl == 0
    with pytest.raises(ZeroDivisionError):
        evaluate(model, reference=lambda ids: 1 / 0, data=held)
    assert [module.training for module in model.modules()] == modes
    assert not reference.training


def test_a_large_vocabulary_is_scored_in_slices_of_bounded_size():
    generator = torch.Generator().manual_seed(0)
    logits, expected = torch.randn((2, 100, 150_000), generator=generator).bfloat16()
    logits[:, 5] = expected[:, 5] = expected[:, 6] = -math.inf
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(getattr(result, "nbytes", 0))
            return result

    with Watching():
        scores = token_scores(logits, expected, torch.arange(100), torch.arange(100) + 7)
    assert max(sizes) <= 16 * 2**20
    for at in (0, 26, 27, 99):
        p, q = (
            torch.distributions.Categorical(logits=each[at].double()) for each in (expected, logits)
        )
        assert scores[0, at] == pytest.approx(float(torch.distributions.kl_divergence(p, q)), 1e-4)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="Gemma 3 needs torch 2.6")
def test_images_reach_both_models_and_their_placeholders_are_not_scored(client, recipe, tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    processor = media.gemma(tmp_path)
    chats = [media.chat([media.shown(media.picture(n)), "What?"], ["Noise."]) for n in range(2)]
    source = Source(rows=[{"messages": chat} for chat in chats])
    data = client.prepare(recipe(source, tokenizer=tmp_path, seq_len=128))
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 1}
    text = {"vocab_size": len(processor.tokenizer), "head_dim": 8, "num_key_value_heads": 1}
    config = Gemma3Config(
        text_config=small | text | {"initializer_range": 0.5},
        vision_config=small | {"image_size": 64, "patch_size": 16},
        mm_tokens_per_image=16,
        image_token_index=processor.tokenizer.image_token_id,
    )
    # The two differ only in how they see images.
    models = []
    for sign in (1, -1):
        torch.manual_seed(0)
        models.append(Gemma3ForConditionalGeneration(config).eval())
        models[-1].model.multi_modal_projector.mm_input_projection_weight.data = sign * torch.eye(8)
    rows = []
    for chat in chats:
        inputs = dict(media.own_batch(processor, [chat]))
        inputs = {name: torch.as_tensor(value) for name, value in inputs.items()}
        ids = inputs.pop("input_ids")[0].tolist()
        mask = [id != config.image_token_id for id in ids]
        assert mask.count(False) == 16
        rows.append(plain_loop(*models, ids, mask, **inputs))
    result = evaluate(models[0], reference=models[1], data=data)
    assert result.kl > 1e-3
    assert_scores(result, rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, d: {"model": "org/name"}, "The model must be a loaded model"),
        (lambda m, d: {"reference": m.model}, "The reference must return logits.*with its head"),
        (lambda m, d: {"model": lambda x: m(x).logits[:, -1:]}, r"the shape \[1, 1, 2000\]"),
        (lambda m, d: {"model": tiny_model(vocab_size=2048)}, "one vocabulary"),
        (lambda m, d: {"reference": tiny_model(vocab_size=5)}, "the model's own tokenizer"),
        (lambda m, d: {"model": lambda x: m(x).logits * math.nan}, "The model gave.*NaN"),
        (lambda m, d: {"reference": lambda x: m(x).logits * math.nan}, "The reference gave.*NaN"),
        (lambda m, d: {"data": d.loader()}, "not its loader"),
        (lambda m, d: {"dp_rank": 0, "dp_size": 2}, "scored 7 of data's 14 rows"),
        (lambda m, d: {"groupsize": 2}, "Did you mean 'group_size'"),
    ],
)
def test_a_mistake_is_named(held, reference, change, message):
    arguments = {"model": reference, "reference": reference, "data": held}
    with pytest.raises(InvalidRequest, match=message):
        evaluate(**arguments | change(reference, held))


def test_a_table_with_nothing_to_predict_is_refused(client, recipe, reference):
    with pytest.raises(InvalidRequest, match="no token to score"):
        evaluate(reference, reference=reference, data=client.prepare(recipe(texts([[2], [3]]))))


def test_ranks_without_a_process_group_each_score_all_rows(held, reference, other, monkeypatch):
    expected = evaluate(other, reference=reference, data=held)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert evaluate(other, reference=reference, data=held) == expected


def test_sources_get_the_shortest_names_that_tell_them_apart():
    assert distinct_names(["/a/x.txt", "org/set"]) == ["x.txt", "org/set"]
    assert distinct_names(["/a/x.txt", "/b/x.txt", "/b/y.txt"]) == ["/a/x.txt", "/b/x.txt", "y.txt"]
    assert distinct_names(["/a/x.txt", "/a/x.txt"]) == ["x.txt #0", "x.txt #1"]


def test_reaching_the_names_imports_no_torch():
    code = "from calibfeed import compare, evaluate; import sys; print(*sys.modules)"
    assert not {"torch", "pyarrow", "transformers"} & set(run(sys.executable, "-c", code).split())
    assert callable(calibfeed.compare) and callable(calibfeed.evaluate)
