"""Signs that a table will calibrate badly, each with its remedy."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from calibfeed.contract.plurals import counted
from calibfeed.contract.recipe import Recipe
from calibfeed_server.pipeline.report.examining import EXAMINED, Examiner
from calibfeed_server.pipeline.report.positions import beyond_the_model, positions_of
from calibfeed_server.pipeline.report.tally import Tally
from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.tokenizer.loaded import Tokenizer
from calibfeed_server.sources import vocabulary

# Each is a share of the table, beyond which there is a finding.
DUPLICATES = 0.1
CUT = 0.5
BOILERPLATE = 0.5
UNKNOWN = 0.01
SHORT_ROWS = 0.75
# These are shares of one source's kept records.
HALF_READ = 0.25
UNANSWERED = 0.5

# A row is far shorter than seq_len if it has less than this share of it.
SHORT = 0.1

_MOST_LISTED = 8
_KNOWN_COLUMNS = {*vocabulary.FOR_THE_MODEL, *vocabulary.CHAT_MEDIA, *vocabulary.VIDEOS}

Finding = tuple[str, str, str]


class Findings:
    """Sums up what was seen in kept samples, and gives all findings when the table is done."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, examiner: Examiner) -> None:
        self._recipe, self._examiner = recipe, examiner
        self._positions = positions_of(tokenizer.reference)
        self._examined: Counter[int] = Counter()
        self._distinct: set[int] = set()
        self._tokens = self._plain = 0
        self._boilerplate = self._unknown = 0.0

    def add(self, source: int, kept: Samples) -> None:
        if not (room := min(EXAMINED - self._examined[source], len(kept))):
            return
        kept = kept.take(slice(room))
        facts = (kept if kept.facts["examined"].all() else self._examiner.examine(kept)).facts
        self._examined[source] += room
        self._distinct.update(facts["checksum"].tolist())
        self._tokens += int(facts["size"].sum())
        self._plain += int(facts["plain"].sum())
        # Added one by one, so that the sums do not depend on the chunks.
        self._unknown = float(np.append(self._unknown, facts["unknown"]).cumsum()[-1])
        self._boilerplate = float(np.append(self._boilerplate, facts["boilerplate"]).cumsum()[-1])

    def found(self, tallies: list[Tally], read_as_cp1252: list[str]) -> list[dict[str, str]]:
        found = [*self._of_content(), *_of_cuts(tallies, self._recipe)]
        found += [*_of_mix(tallies, self._recipe), *_of_templates(tallies)]
        found += [finding for tally in tallies for finding in _of_records(tally)]
        found += _of_short_rows(tallies, self._recipe)
        for name in read_as_cp1252:
            message = f"{name} is not UTF-8, and was read as Windows-1252."
            found.append(("guessed_encoding", message, "Check its accents, or pass encoding=."))
        listed = [{"kind": kind, "message": text, "remedy": remedy} for kind, text, remedy in found]
        return listed + beyond_the_model(max(t.longest_segment for t in tallies), self._positions)

    def _of_content(self) -> Iterator[Finding]:
        records = self._examined.total()
        if (share := 1 - len(self._distinct) / records) > DUPLICATES:
            yield (
                "duplicates",
                f"{share:.0%} of the records kept have the same tokens as an earlier one.",
                "Pass dedupe=True.",
            )
        if (share := self._boilerplate / self._tokens) > BOILERPLATE:
            yield (
                "boilerplate",
                f"About {share:.0%} of the tokens are the chat template's own or a system prompt.",
                "Use longer chats, a larger seq_len or a shorter system_prompt.",
            )
        recipe = self._recipe
        meant = recipe.compat == "gptq" or any(each.join is not None for each in recipe.sources)
        if self._examiner.chat_model and self._plain == records and not meant:
            yield (
                "plain_text",
                "The tokenizer is a chat model's, but no row uses its chat template.",
                "Mix in a chat source, or pass Source(..., as_chat=True).",
            )
        if (share := self._unknown / self._tokens) > UNKNOWN:
            yield (
                "unknown_tokens",
                f"{share:.1%} of the tokens are unknown to the tokenizer, or the text '<unk>'.",
                "Use the raw version of the data, in a language that the tokenizer covers.",
            )


def _of_cuts(tallies: list[Tally], recipe: Recipe) -> Iterator[Finding]:
    cut = sum(tally.tokens_cut for tally in tallies)
    share = cut / (cut + sum(tally.tokens for tally in tallies))
    if share > CUT and recipe.fit in ("truncate", "full") and recipe.compat != "gptq":
        yield (
            "much_cut",
            f"{share:.0%} of the kept records' tokens were cut away, so rows show only beginnings.",
            "Raise seq_len."
            if any(tally.source.has_partners for tally in tallies)
            else "Raise seq_len, or pass fit='window' or fit='pack'.",
        )


def _of_short_rows(tallies: list[Tally], recipe: Recipe) -> Iterator[Finding]:
    """Prompts, pairs and rows with media are short by nature, and are not meant to be joined."""
    judged = [
        tally
        for tally in tallies
        if not (tally.source.prompt_only or tally.source.has_partners or tally.has_media)
    ]
    lengths = sum((tally.lengths for tally in judged), Counter[int]())
    short = sum(rows for length, rows in lengths.items() if length < recipe.seq_len * SHORT)
    share = short / sum(tally.rows for tally in tallies)
    if share > SHORT_ROWS and recipe.fit == "truncate":
        yield (
            "short_rows",
            f"{share:.0%} of the rows are shorter than a tenth of seq_len={recipe.seq_len}, so "
            "the table has few tokens and hardly any at late positions.",
            "Pass fit='pack' to join records into full rows, or use longer records.",
        )


def _of_records(tally: Tally) -> Iterator[Finding]:
    """Findings of what one source's records hold, and their rows do not."""
    label, kept = tally.source.label, counted(tally.kept, "record")
    if message := tally.no_match():
        yield "no_match", message, "Check the filters, or loosen them."
    if (halves := tally.fuller_texts.total()) > tally.kept * HALF_READ:
        [(pattern, _)] = tally.fuller_texts.most_common(1)
        yield (
            "half_read",
            f"In {halves:,} of {kept} of {label}, a column that was left out is longer than the "
            "text that was read.",
            f"Pass Source(..., text={pattern!r}) to read both, or name the one column with text=.",
        )
    # Any other column is there for its length, and even a date is longer than some chats.
    if unread := [
        f"{name!r} in {count:,}"
        for name, count in tally.unread.most_common()
        if vocabulary.last_step(name) in _KNOWN_COLUMNS or count > tally.kept * HALF_READ
    ]:
        names = ", ".join(unread[:_MOST_LISTED])
        yield (
            "unread_columns",
            f"{label} holds more for the model than is in its rows: {names} of {kept}.",
            "Name what belongs in a row with text=, messages=[...] or tools=.",
        )
    if tally.unanswered > tally.kept * UNANSWERED:
        yield (
            "no_answers",
            f"The assistant says nothing in {tally.unanswered:,} of {kept} of {label}, so these "
            "rows have none of the tokens that the model would write.",
            "Name the answers with messages=[...], or pass prompt_only=True if prompts are meant.",
        )


def _of_mix(tallies: list[Tally], recipe: Recipe) -> Iterator[Finding]:
    weighted = [tally for tally in tallies if tally.source.num_samples is None]
    tokens = sum(tally.tokens for tally in weighted)
    if recipe.num_samples is None or recipe.like is not None or not tokens:
        return
    weights = sum(tally.source.weight or 1 for tally in weighted)
    for tally in weighted:
        asked, got = (tally.source.weight or 1) / weights, tally.tokens / tokens
        if got < asked / 2 or got < asked - 0.2:
            short = tally.rows < (tally.count or 1)
            yield (
                "skewed_mix",
                f"{tally.source.label} has {asked:.0%} of the weight but {got:.0%} of the tokens.",
                "It gave too few rows: add data to it, or change num_samples or its weight."
                if short
                else "Weights are shares of rows. Raise its weight for more tokens."
                if any(each.has_media or each.source.has_partners for each in tallies)
                else "Pass fit='pack', which makes weights shares of tokens and not of rows.",
            )


def _of_templates(tallies: list[Tally]) -> Iterator[Finding]:
    for tally in tallies:
        if tally.omitted:
            parts = ", ".join(
                f"{part.replace('_', ' ')} in {count:,}" for part, count in tally.omitted.items()
            )
            yield (
                "left_out_by_template",
                f"The chat template does not print parts of {tally.source.label}: {parts} of "
                f"{counted(tally.kept, 'chat')}.",
                "Pass a chat_template= that prints them, or use data without them.",
            )
