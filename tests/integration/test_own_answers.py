"""`generate` against a real `transformers serve`, and the example that quantizes on its answers."""

import pytest

import calibfeed
from harness.chat_servers import transformers_serve
from harness.checkpoints import PROJECTIONS, saved_tensors
from harness.manual import write_jsonl
from harness.models import SMOL, reference
from harness.tables import turns
from harness.words import served_rows

ENVIRONMENT = "llm-compressor"
QUESTIONS = ["What is the capital of France?", "Write a long story.", "Say hello.", "Name a fruit."]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with transformers_serve(SMOL, tmp_path_factory.mktemp("serve")) as url:
        yield url


def greedy_answers(questions, max_tokens):
    """Each question's answer by transformers alone, and whether it was cut."""
    from transformers import AutoModelForCausalLM

    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), reference(SMOL)
    for question in questions:
        asked = tokenizer.apply_chat_template(
            turns(question), add_generation_prompt=True, return_tensors="pt"
        )
        [ids] = model.generate(**asked, do_sample=False, max_new_tokens=max_tokens)
        new = ids[asked["input_ids"].shape[1] :].tolist()
        yield tokenizer.decode(new, skip_special_tokens=True), new[-1] != tokenizer.eos_token_id


def test_the_rows_hold_the_answers_that_the_model_gives(server, url):
    questions = QUESTIONS[:2]
    prompts = calibfeed.Recipe(calibfeed.Source(rows=questions), tokenizer=SMOL, num_samples=None)
    options = {"url": url, "name": "real", "server": server.address, "temperature": 0}
    with pytest.raises(calibfeed.InvalidRequest, match="gives no answers of 'other'"):
        calibfeed.generate(prompts, model="other", **options)

    table = calibfeed.generate(prompts, model=SMOL, max_tokens=12, **options)

    answers, cuts = zip(*greedy_answers(questions, 12), strict=True)
    chats = map(turns, questions, answers)
    assert sorted(served_rows(table)) == sorted(
        reference(SMOL).apply_chat_template(chat)["input_ids"] for chat in chats
    )
    assert "Paris" in answers[0]
    assert table.report["answers"]["cut_by_max_tokens"] == sum(cuts) == 1


def test_the_example_ends_in_a_quantized_model(quantizer, small_model, url, server, tmp_path):
    source = write_jsonl(tmp_path / "prompts.jsonl", [{"text": text} for text in QUESTIONS])
    printed = quantizer.example("own_answers.py", small_model, source, url, "out", SMOL)
    assert "'answered': 4" in printed
    assert calibfeed.Client(server.address).dataset("own-answers").num_rows == 4
    assert len(saved_tensors(tmp_path / "out", ".weight_packed")) == PROJECTIONS
