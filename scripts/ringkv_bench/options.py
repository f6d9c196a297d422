"""What a run was asked for, and the programs that it needs."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
PEERS_VARIABLE = "RINGKV_BENCH_PEERS"
SYSTEMS = ("ringkv", "kvrocks", "valkey")
BLOB_BYTES = 10_240


class BenchError(Exception):
    """Ends the run. The message names the cause and, where there is one, the fix."""


@dataclass(frozen=True)
class Options:
    """The defaults are a full run, which is the only kind that writes bench-results/."""

    binaries: Path | None = None
    systems: tuple[str, ...] = SYSTEMS
    cells: tuple[str, ...] = ()
    seconds: float | None = None
    repeats: int = 3
    rate: int = 17_000
    scale: float = 1.0
    files: Path = Path("/usr/share/doc")
    quick: bool = False

    def program(self, name: str) -> Path:
        return (self.binaries or TARGET / "release") / name

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def select(self, names: list[str]) -> list[str]:
        """The cells that have all the dash-separated words of any one `--cells` pattern."""
        patterns = [set(pattern.lower().split("-")) for pattern in self.cells] or [set()]
        chosen = [n for n in names if any(p <= set(n.lower().split("-")) for p in patterns)]
        if not chosen:
            raise BenchError(f"--cells matches nothing in this suite; it has {', '.join(names)}")
        return chosen


def output_of(*command: str | Path, timeout_seconds: float = 60) -> str:
    """Runs a command to its end, which must be a success."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_seconds)
    if done.returncode != 0:
        name = Path(command[0]).name
        raise BenchError(f"{name} ended with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()


def build(*flags: str) -> None:
    command = ["cargo", "build", "--release", "-p", "ringkv", "-p", "ringkv-loadgen"]
    if subprocess.run([*command, *flags], cwd=ROOT).returncode != 0:
        raise BenchError("the release build failed")


def peer_program(name: str) -> Path:
    """A program of Kvrocks or Valkey, which are installed on first use."""
    prefix = Path(os.environ.get(PEERS_VARIABLE, TARGET / "peers")).absolute()
    program = prefix / "bin" / name
    if program.exists():
        return program
    if prefix.is_dir() and any(prefix.iterdir()):
        # `micromamba create` would replace whatever is there.
        raise BenchError(f"{prefix} has no bin/{name}; set {PEERS_VARIABLE} to a new directory")
    if not shutil.which("micromamba"):
        raise BenchError(
            f"{name} is not in {prefix}, and micromamba, which installs it, is not on PATH. "
            f"Install micromamba, or set {PEERS_VARIABLE} to a prefix whose bin/ holds kvrocks, "
            "valkey-server and valkey-benchmark, or pass --systems ringkv"
        )
    packages = ["-c", "conda-forge", "kvrocks", "valkey-server"]
    if subprocess.run(["micromamba", "create", "-y", "-p", str(prefix), *packages]).returncode:
        raise BenchError("micromamba could not install Kvrocks and Valkey")
    return program


def system_program(name: str, package: str) -> Path:
    if not (path := shutil.which(name)):
        raise BenchError(f"{name} is not on PATH; on Debian, run apt-get install {package}")
    return Path(path)


def size_name(size: int) -> str:
    for unit, unit_bytes in (("MB", 1 << 20), ("KB", 1 << 10)):
        if size % unit_bytes == 0:
            return f"{size // unit_bytes}{unit}"
    return f"{size}B"


def versions(options: Options, systems: tuple[str, ...]) -> dict[str, str]:
    found = {"ringkv": output_of(options.program("ringkv"), "--version")}
    if (ROOT / ".git").exists():
        found["commit"] = output_of("git", "-C", ROOT, "describe", "--always", "--dirty")
    for system, program in (("kvrocks", "kvrocks"), ("valkey", "valkey-server")):
        if system in systems:
            found[system] = output_of(peer_program(program), "--version")
    return found
