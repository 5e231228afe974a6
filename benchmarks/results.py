"""Measurements, their targets, and how they are printed."""

import dataclasses
import json
import statistics
from dataclasses import dataclass
from typing import Literal

from benchmarks.run import ROOT

SAVED = ROOT / "build" / "bench"


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        spread = f"{_number(min(self.values))} to {_number(max(self.values))}, n={len(self.values)}"
        return f"{self.name}: {_number(self.median)} {self.unit} ({spread})"


@dataclass(frozen=True)
class Row:
    """`bound` applies to the ratio of medians, or without an `other` to the figure itself."""

    work: str
    ours: Figure
    other: Figure | None = None
    sense: Literal["faster", "at least", "at most"] = "at least"
    bound: float | None = None

    @property
    def score(self) -> float:
        if self.other is None:
            return self.ours.median
        ratio = self.ours.median / self.other.median
        return 1 / ratio if self.sense == "faster" else ratio

    @property
    def met(self) -> bool:
        assert self.bound is not None
        return self.score <= self.bound if self.sense == "at most" else self.score >= self.bound

    def verdict(self, judged: bool) -> str:
        suffix = "x faster" if self.sense == "faster" else "x"
        parts = [f"{_number(self.score)}{suffix}"] if self.other else []
        if judged and self.bound is not None:
            sense = "at most" if self.sense == "at most" else "at least"
            parts.append(f"target {sense} {self.bound:g}: {'met' if self.met else 'MISSED'}")
        return "; ".join(parts)


def table(group: str, rows: list[Row], *, judged: bool) -> str:
    lines = [f"\n## {group}\n", "| Work | Median (spread) | Beside | Ratio |", "|---|---|---|---|"]
    lines += [f"| {r.work} | {r.ours} | {r.other or ''} | {r.verdict(judged)} |" for r in rows]
    return "\n".join(lines)


def save(group: str, rows: list[Row]) -> None:
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{group}.json").write_text(json.dumps(list(map(dataclasses.asdict, rows)), indent=1))


def load(group: str) -> list[Row]:
    rows = json.loads((SAVED / f"{group}.json").read_text())
    for row in rows:
        row.update({side: Figure(**row[side]) for side in ("ours", "other") if row[side]})
    return [Row(**row) for row in rows]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
