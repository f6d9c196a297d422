"""A suite's findings, as a Markdown page and as JSON."""

import json
import sys
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from . import machine
from .options import ROOT, TARGET

RESULTS = ROOT / "bench-results"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def figure(value: float | None) -> str:
    """Three significant digits, or all the whole ones."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 5):.3g}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


@dataclass(frozen=True)
class Check:
    what: str
    target: str
    result: str
    met: bool


@dataclass
class Report:
    title: str
    method: list[str]
    versions: dict[str, str]
    checks: list[Check] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    runs: dict[str, Any] = field(default_factory=dict)
    lead: str = ""
    # By their paths in a directory of the suite's name, beside the page.
    attachments: dict[str, bytes] = field(default_factory=dict)

    def at_least(self, what: str, value: float, bound: float, unit: str = "") -> None:
        self.compare(what, value, f"at least {figure(bound)}", unit, value >= bound)

    def at_most(self, what: str, value: float, bound: float, unit: str = "") -> None:
        self.compare(what, value, f"at most {figure(bound)}", unit, value <= bound)

    def under(self, what: str, value: float, bound: float, unit: str = "") -> None:
        self.compare(what, value, f"under {figure(bound)}", unit, value < bound)

    def none(self, what: str, count: int) -> None:
        self.compare(what, count, "0", "", count == 0)

    def compare(self, what: str, value: float, target: str, unit: str, met: bool) -> None:
        self.checks.append(Check(what, target + unit, figure(value) + unit, met))

    def publish(self, suite: str, command: str, into: Path | None) -> None:
        context = {
            "command": command,
            "date": datetime.now(UTC).date().isoformat(),
            "machine": machine.describe(),
            "versions": self.versions,
        }
        facts = {"command": f"`{command}`", "date": context["date"]}
        facts |= machine.describe() | self.versions
        checks = [
            [c.what, c.target, c.result, "met" if c.met else "**missed**"] for c in self.checks
        ]
        sections = {
            "Targets": table(["What", "Target", "Result", ""], checks),
            **self.tables,
            "Method": "\n".join(f"- {item}" for item in self.method),
            "Run": "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        }
        parts = [f"# {self.title}", self.lead, *(f"## {h}\n\n{t}" for h, t in sections.items())]
        page = "\n\n".join(filter(None, parts)) + "\n"
        print(page, flush=True)
        if into is None:
            progress("This was a partial run, so bench-results/ is unchanged.")
            return
        targets = [asdict(check) for check in self.checks]
        data = context | {"method": self.method, "targets": targets, "runs": self.runs}
        into.mkdir(parents=True, exist_ok=True)
        (into / f"{suite}.md").write_text(page)
        # A server's error message may name one of its files.
        text = json.dumps(data, indent=1).replace(str(TARGET), "target")
        (into / f"{suite}.json").write_text(text + "\n")
        for name, contents in self.attachments.items():
            (into / suite / name).parent.mkdir(parents=True, exist_ok=True)
            (into / suite / name).write_bytes(contents)
