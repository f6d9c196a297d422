"""Reads the examples out of the manual.

A block of shell is run unless the line above it says otherwise:

    <!-- not run: REASON -->     its ringkv commands are only parsed
    <!-- on a secure node -->    it runs against a node with TLS and tokens

A comment `prints TEXT` at the end of a line is checked against the output.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "tuning/README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = ("ringkv", "ringkv-loadgen")
PROMISE = re.compile(r" +(?:#|//) prints (.+)$", re.MULTILINE)

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>[^\n]*) -->\n)?^ *```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_SECURE = "on a secure node"
_NOT_RUN = "not run: "
# Pages on which no shell is run, each with the reason.
_PAGES_NOT_RUN = {
    "docs/loadgen.md": "its loads take minutes",
    "docs/python.md": "it builds the client; its Python is run by the client's own tests",
    "docs/testing.md": "it would run the tests inside themselves",
}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    is_run: bool
    is_secure: bool

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"

    def lines(self) -> list[str]:
        return self.text.replace("\\\n", " ").splitlines()

    def commands(self) -> Iterator[list[str]]:
        """The words of each command, less redirections and wrappers. Nothing is expanded."""
        for line in self.lines():
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words: list[str] = []
            for token in lexer:
                if token in ("|", "||", "&", "&&", ";", "(", ")"):
                    yield from _unwrapped(words)
                    words = []
                elif set(token) <= set("<>&") and token:
                    lexer.get_token()
                else:
                    words.append(token)
            yield from _unwrapped(words)


def _unwrapped(words: list[str]) -> Iterator[list[str]]:
    match words:
        case ["sudo", "-u", _, *rest] | ["sudo", *rest]:
            yield from _unwrapped(rest)
        case [setting, *rest] if re.match(r"\w+=", setting):
            yield from _unwrapped(rest)
        case ["cargo", "run", *rest] if "--bin" in rest and "--" in rest:
            yield [rest[rest.index("--bin") + 1], *rest[rest.index("--") + 1 :]]
        case [program, *rest]:
            name = Path(program).name
            yield [name if name in PROGRAMS else program, *rest]


def blocks() -> Iterator[Block]:
    for path in PAGES:
        page, text = str(path.relative_to(ROOT)), path.read_text()
        for found in _BLOCK.finditer(text):
            mark = found["mark"] or ""
            if mark not in ("", _SECURE) and not mark.startswith(_NOT_RUN):
                raise ValueError(f"{page}: unknown mark {mark!r}")
            yield Block(
                page=page,
                line=1 + text.count("\n", 0, found.start("language")),
                language="sh" if found["language"] in ("bash", "shell") else found["language"],
                text=found["text"],
                is_run=not mark.startswith(_NOT_RUN) and page not in _PAGES_NOT_RUN,
                is_secure=mark == _SECURE,
            )


def mentions() -> set[str]:
    """What follows `ringkv` wherever the prose names a command."""
    return {span for path in PAGES for span in re.findall(r"`ringkv ([^`]+)`", path.read_text())}
