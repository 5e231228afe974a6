"""The fenced blocks of the README and the manual. docs/development.md gives the rules."""

import re
import textwrap
from dataclasses import dataclass

from harness.programs import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(
    r"^(?: *<!-- (?:not run: (?P<reason>[^\n]+?)|file: (?P<file>\S+)) -->\s*\n)?"
    r" *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Block:
    place: str
    language: str
    code: str
    reason_not_run: str | None
    file: str | None

    @property
    def runs(self):
        return self.language in ("python", "bash") and not (self.reason_not_run or self.file)


def blocks(page):
    text = page.read_text()
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start("code"))
        code = textwrap.dedent(found["code"])
        yield Block(f"{page.name}:{line}", found["language"], code, found["reason"], found["file"])
