"""What the binary says of itself: completions, man pages and --check."""

from pathlib import Path

import pytest
from manual_sandbox import BINARY, output_of


def test_bash_completes_a_commands_flag(tmp_path: Path) -> None:
    script = output_of(BINARY, "completions", "bash", cwd=tmp_path)
    script += """
        COMP_WORDS=(ringkv table create --conf) COMP_CWORD=3
        _ringkv ringkv --conf create
        echo "${COMPREPLY[@]}"
    """
    (tmp_path / "complete").write_text(script)
    assert output_of("bash", "complete", cwd=tmp_path) == "--conflicts\n"


def test_a_nested_command_has_its_own_man_page(tmp_path: Path) -> None:
    output_of(BINARY, "man", "new/man1", cwd=tmp_path)
    assert r"ringkv\-table(1)" in (tmp_path / "new/man1/ringkv.1").read_text()
    assert r"\-\-conflicts" in (tmp_path / "new/man1/ringkv-table-create.1").read_text()


def test_check_runs_nothing(tmp_path: Path) -> None:
    output_of(BINARY, "--check", "man", "pages", cwd=tmp_path)
    output_of(BINARY, "--check", "serve", "--dir=node", "--listen=127.0.0.1:29400", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_check_refuses_settings_that_a_node_would(tmp_path: Path) -> None:
    (tmp_path / "node.toml").write_text('listen = "127.0.0.1:29400"\nmemory = "1MiB"')
    with pytest.raises(AssertionError, match="too little"):
        output_of(BINARY, "--check", "serve", "--config=node.toml", cwd=tmp_path)
