"""The live table that takes the answers, and the account of every prompt."""

from collections.abc import Mapping
from typing import Any

from calibfeed.contract.errors import InvalidRequest, NotEnoughData
from calibfeed.contract.plurals import counted
from calibfeed.dataset import Dataset
from calibfeed.generation.answer_writer import AnswerWriter
from calibfeed.generation.chat_api import Answer
from calibfeed.generation.prompts import Prompt, Prompts
from calibfeed.generation.put_keys import ANSWER, CUTS, PutKeys, taken
from calibfeed.prepare.progress import Progress, warn

_MOST_REASONS = 3


def check_prompts(prompts: Prompts, rows: dict[str, Any], allow_fewer: bool) -> set[int]:
    """The rows that are not worth sending. Unless `allow_fewer`, any such row is an error."""
    # With another tokenizer or template, the lengths that the server gave do not hold.
    shaping = ("tokenizer", "chat_template", "template_kwargs")
    measured = all(rows[name] == getattr(prompts.recipe, name) for name in shaping)
    own_tokenizer = rows["tokenizer"] == prompts.recipe.tokenizer
    if own_tokenizer and not rows["chat_template"] and any(p.no_template for p in prompts):
        raise InvalidRequest(
            "A prompt and its answer are a chat, but the prompts' tokenizer has no chat template. "
            "Give generate the tokenizer= of an instruction-tuned model, or a chat_template=."
        )
    seq_len = rows["seq_len"]
    bad = {prompt.row: prompt.problem for prompt in prompts if prompt.problem}
    long = {p.row: p.tokens for p in prompts if measured and p.tokens >= seq_len}
    faults = []
    if bad:
        faults.append(f"{counted(len(bad), 'row')} without a prompt ({next(iter(bad.values()))})")
    if long:
        faults.append(
            f"{counted(len(long), 'prompt')} of up to {max(long.values()):,} tokens, after which "
            f"seq_len={seq_len} leaves no room for an answer"
        )
    left_out = {*bad, *long}
    problem = f"The table of {counted(prompts.count, 'prompt')} has {', and '.join(faults)}."
    some_remain = len(left_out) < prompts.count
    if left_out and not (allow_fewer and some_remain):
        raise InvalidRequest(
            problem
            + " Give generate a larger seq_len=." * bool(long)
            + " To leave them out, pass allow_fewer=True." * some_remain
        )
    if left_out:
        warn(f"{problem} They are not sent, and count as failed.")
    return left_out


class AnswerTable(Progress):
    """Puts answers into a live table, and shows how far it is."""

    def __init__(self, name: str, writer: AnswerWriter, keys: PutKeys, prompts: int) -> None:
        super().__init__()
        self._name, self._writer, self._keys, self._prompts = name, writer, keys, prompts
        self._rows = keys.rows_by_fact(writer.facts(), name)
        if writer.sealed and not self._rows[ANSWER]:
            raise taken(name, "rows that this generate did not put")
        self._asked = self._failed = 0
        self._reasons: list[str] = []
        self._warned = False
        self._draw()

    def has(self, prompt: Prompt) -> bool:
        return prompt.row in self._rows[ANSWER]

    def add(self, prompt: Prompt, answer: Answer | str) -> None:
        """Takes a prompt's answer, or the reason why it has none."""
        self._asked += 1
        if isinstance(answer, Answer):
            self._put(prompt, answer)
        else:
            self._failed += 1
            if len(self._reasons) < _MOST_REASONS:
                self._reasons.append(f"Row {prompt.row} of the prompts failed: {answer}.")
                warn(self._reasons[-1])
        self._draw()

    def _put(self, prompt: Prompt, answer: Answer) -> None:
        record = prompt.record | {"messages": [*prompt.record["messages"], answer.turn]}
        report = self._writer.put_answer(record, self._keys.key(prompt.row, ANSWER), cut=answer.cut)
        self._rows[ANSWER].add(prompt.row)
        if report.repeated:  # Another run was faster, and this answer is not the table's.
            return
        for fact, holds in zip(CUTS, (answer.cut, report.tokens_cut), strict=True):
            if holds:
                self._rows[fact].add(prompt.row)
        for finding in report.findings:
            # A template that drops the reasoning is worth knowing of before the hours are spent.
            if finding["kind"] == "left_out_by_template" and not self._warned:
                self._warned = True
                warn(f"{finding['message']} {finding['remedy']}")

    def _draw(self) -> None:
        answered, cut = len(self._rows[ANSWER]), len(self._rows[CUTS[0]] | self._rows[CUTS[1]])
        detail = f"{answered:,} of {counted(self._prompts, 'answer')}, {self._failed:,} failed"
        self._show("generating", answered + self._failed, self._prompts, f"{detail}, {cut:,} cut")

    def seal(self, allow_fewer: bool) -> Dataset:
        """The sealed table, with the counts in its report. A table with gaps may stay open."""
        rows = self._keys.rows_by_fact(self._writer.facts(), self._name)  # Other runs' too.
        counts = {
            "prompts": self._prompts,
            "answered": len(rows[ANSWER]),
            "failed": self._prompts - len(rows[ANSWER]),
            **{fact: len(rows[fact]) for fact in CUTS},
            "asked": self._asked,
        }
        may_have_gaps = self._writer.sealed or (allow_fewer and counts["answered"])
        if counts["failed"] and not may_have_gaps:
            raise NotEnoughData(
                f"{summary(counts)} {' '.join(self._reasons)} The table {self._name!r} stays open. "
                "Run this again to ask for what is missing"
                + ", or pass allow_fewer=True to seal it without that" * bool(counts["answered"])
                + "."
            )
        table = self._writer.seal()
        counts["dropped"] = sum(table.report["dropped"].values())
        table.report["answers"] = counts
        if has_faults(counts):
            warn(summary(counts))
        for finding in table.report["findings"] if self._asked else ():
            warn(f"{finding['message']} {finding['remedy']}")
        return table


def has_faults(counts: Mapping[str, int]) -> bool:
    return any(counts[name] for name in ("failed", "dropped", *CUTS))


def summary(counts: Mapping[str, int]) -> str:
    """The counts of a run, as a sentence."""
    dropped = counts.get("dropped", 0)
    return (
        f"{counts['answered']:,} of {counted(counts['prompts'], 'prompt')} answered, "
        f"{counts['failed']:,} failed; {counts[CUTS[0]]:,} cut by max_tokens, "
        f"{counts[CUTS[1]]:,} by seq_len"
        + f"; {dropped:,} dropped as bad rows" * bool(dropped)
        + "."
    )
