"""A cluster and a working directory in which an example can reach nothing else."""

import os
import re
import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from manual_blocks import ROOT

BINARY = Path(os.environ.get("RINGKV_BINARY", ROOT / "target/debug/ringkv")).absolute()
# It bounds a failing test, not a passing one.
PATIENCE_SECONDS = 60

# A loopback address for this process alone, so that its ports are free.
_HOST = str(IPv4Address("127.0.0.0") + ((1 << 23) | os.getpid()))
_PORT = 29400
_HOSTS = re.compile(r"(?<=://)[\w.-]+|[\w.-]+(?=:\d{4,5}\b)|\b\d+(?:\.\d+){3}\b")


@dataclass(frozen=True)
class Sandbox:
    home: Path
    # The host by which the manual names this cluster's first node.
    alias: str

    def aimed_here(self, example: str) -> str:
        for port_above in (0, 2):
            old, new = f"{self.alias}:{7400 + port_above}", f"{_HOST}:{_PORT + port_above}"
            example = example.replace(old, new)
        strangers = set(_HOSTS.findall(example)) - {_HOST}
        assert not strangers, f"an example that names {strangers} must be marked as not run"
        return example

    def run(self, *command: str | Path) -> str:
        environment = {
            "HOME": str(self.home),
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "RINGKV_ADDR": f"{_HOST}:{_PORT}",
        }
        return output_of(*command, cwd=self.home, environment=environment)


def output_of(*command: str | Path, cwd: Path, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, f"exit status {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def sandbox(home: Path, *, is_secure: bool = False) -> Iterator[Sandbox]:
    """Runs `ringkv dev`, or a secure node that leaves its credentials in `home`."""
    _furnish(home)
    kind = ["serve", "--secure", "--dir=."] if is_secure else ["dev"]
    command = [str(BINARY), *kind, f"--listen={_HOST}:{_PORT}", "--shards=1", "--memory=128MiB"]
    with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, text=True) as nodes:
        try:
            assert nodes.stdout
            assert select.select([nodes.stdout], [], [], PATIENCE_SECONDS)[0], "no node is ready"
            assert nodes.stdout.readline().startswith("ready")
            yield Sandbox(home, alias="10.0.0.1" if is_secure else "127.0.0.1")
        finally:
            nodes.terminate()


def _furnish(home: Path) -> None:
    """Provides the files that the manual takes its reader to have."""
    for name in ("cat.jpg", "photo.jpg"):
        (home / name).write_bytes(bytes(range(256)))
    (home / "trades.csv").write_text(
        "customer_id,txn_timestamp,txn_id,isin\nc7,2026-04-01T09:30:00Z,1,INF209K01\n"
    )
    (home / "target").mkdir()
    (home / "target/release").symlink_to(BINARY.parent)
    # Otherwise curl takes an HTTP error for a success.
    (home / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
