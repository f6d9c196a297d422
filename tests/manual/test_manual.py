"""The manual's examples work as written. manual_blocks.py has the marks that a page may use."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

import pytest
from manual_blocks import PROMISE, ROOT, Block, blocks, mentions
from manual_sandbox import BINARY, Sandbox, output_of, sandbox

BLOCKS = list(blocks())
SHELL = [block for block in BLOCKS if block.language == "sh"]
README = {block.language: block for block in BLOCKS if block.page == "README.md"}


def sittings() -> list[list[Block]]:
    """A page's blocks share a new cluster, so each may rest on those above it and on no other."""
    groups = defaultdict(list)
    for block in SHELL:
        if block.is_run:
            groups[block.page, block.is_secure].append(block)
    return list(groups.values())


def assert_printed(example: str, output: str) -> None:
    for promise in PROMISE.findall(example):
        assert re.search(rf"(?<!\w){re.escape(promise)}(?!\w)", output), f"{example}\n{output}"


def run_shell(block: Block, box: Sandbox) -> None:
    for words in block.commands():
        is_node = words[:2] in (["ringkv", "dev"], ["ringkv", "serve"])
        assert not is_node and "sudo" not in block.text, f"{block} must be marked as not run"
    lines = [box.aimed_here(line) for line in block.lines()]
    script = "\n".join(
        f"{{ {line}\n}} >.printed{index}" if PROMISE.search(line) else line
        for index, line in enumerate(lines)
    )
    box.run("bash", "-euxo", "pipefail", "-c", script)
    for index, line in enumerate(lines):
        if PROMISE.search(line):
            assert_printed(line, (box.home / f".printed{index}").read_text())


@pytest.mark.parametrize("sitting", sittings(), ids=lambda sitting: str(sitting[0]))
def test_shell_examples_run(sitting: list[Block], tmp_path: Path) -> None:
    with sandbox(tmp_path, is_secure=sitting[0].is_secure) as box:
        for block in sitting:
            run_shell(block, box)


@pytest.mark.parametrize("block", [block for block in SHELL if not block.is_run], ids=str)
def test_examples_that_cannot_run_are_parsed(block: Block, tmp_path: Path) -> None:
    (tmp_path / "cluster.secret").write_text("ab" * 32)
    for program, *arguments in block.commands():
        arguments = [word.replace("/etc/ringkv/", f"{ROOT}/tuning/") for word in arguments]
        if program == "ringkv":
            output_of(BINARY, "--check", *arguments, cwd=tmp_path)
        elif program == "ringkv-loadgen":
            # The parser goes through all that comes before --help, and then nothing runs.
            output_of(BINARY.with_name(program), *arguments, "--help", cwd=tmp_path)
        elif program.startswith("scripts/"):
            assert (ROOT / program).is_file()


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language == "toml"], ids=str)
def test_settings_are_valid(block: Block, tmp_path: Path) -> None:
    (tmp_path / "settings.toml").write_text(block.text)
    output_of(BINARY, "--check", "serve", "--config=settings.toml", cwd=tmp_path)


def test_commands_and_flags_named_in_prose_exist() -> None:
    for mention in mentions():
        words = mention.removeprefix("--check ").split()
        command = takewhile(lambda word: re.fullmatch("[a-z]+", word), words)
        usage = output_of(BINARY, *command, "--help", cwd=ROOT)
        flags = re.compile(r"--[a-z-]+")
        assert set(flags.findall(" ".join(words))) <= set(flags.findall(usage)), mention


def test_the_readmes_python_runs(tmp_path: Path) -> None:
    with sandbox(tmp_path) as box:
        example = box.aimed_here(README["python"].text)
        assert_printed(example, box.run(sys.executable, "-c", example))


def test_the_readmes_rust_runs(tmp_path: Path) -> None:
    # This is the build that scripts/test has made, so cargo only says where its files are.
    build = ["cargo", "build", "--workspace", "--locked", "--lib", "--bins", "--examples"]
    messages = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT).splitlines()
    files = [Path(name) for line in messages for name in json.loads(line).get("filenames", [])]
    rustc = [
        "rustc",
        "--edition=2024",
        *(f"-Ldependency={directory}" for directory in {file.parent for file in files}),
        *(f"--extern=ringkv_client={it}" for it in files if it.match("libringkv_client*")),
    ]
    with sandbox(tmp_path) as box:
        example = box.aimed_here(README["rust"].text)
        source = tmp_path / "readme.rs"
        source.write_text(f"fn main() -> Result<(), ringkv_client::Error> {{\n{example}Ok(())\n}}")
        output_of(*rustc, source, "--out-dir", tmp_path, cwd=ROOT)
        assert_printed(example, box.run(tmp_path / "readme"))
