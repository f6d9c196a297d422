"""The machine: its description, its CPUs, and the disk under the servers' data."""

import os
import platform
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .options import TARGET, BenchError, output_of

EVICTION_PERIOD_SECONDS = 0.25


def proc_field(file: str, name: str) -> str:
    """The value on the first `name: value` line of a file in /proc, or "" if there is none."""
    for line in Path(file).read_text().splitlines():
        label, _, value = line.partition(":")
        if label.strip() == name:
            return value.strip()
    return ""


def file_system() -> str:
    TARGET.mkdir(exist_ok=True)
    return output_of("findmnt", "--noheadings", "--first-only", "-o", "FSTYPE", "-T", TARGET)


def describe() -> dict[str, str]:
    memory_kib = int(proc_field("/proc/meminfo", "MemTotal").split()[0])
    model = proc_field("/proc/cpuinfo", "model name") or platform.machine()
    if family := proc_field("/proc/cpuinfo", "cpu family"):
        model += f" (family {family})"
    device = block_device()
    return {
        "CPUs": f"{len(os.sched_getaffinity(0))} x {model}",
        "memory": f"{memory_kib / 2**20:.0f} GiB",
        "kernel": f"Linux {platform.release()}",
        "disk": file_system() + (f" on {device.name}" if device else ""),
    }


def server_and_client_cpus() -> tuple[int, int]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise BenchError("this suite needs two CPUs: one for the server and one for the load")
    return cpus[0], cpus[1]


@contextmanager
def scratch() -> Iterator[Path]:
    """A directory on a real disk, removed afterwards."""
    if file_system() == "tmpfs":
        raise BenchError(f"{TARGET} is on tmpfs, where a sync is free; set CARGO_TARGET_DIR")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=TARGET) as directory:
        yield Path(directory)


def block_device() -> Path | None:
    """The whole disk under the data, since a partition counts no flushes."""
    number = TARGET.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if (device / "partition").exists():
        return device.parent
    return device if device.exists() else None


@dataclass(frozen=True)
class DiskCounts:
    """Requests that the disk has completed, for every process on the machine."""

    reads: int
    flushes: int


def disk_counts() -> DiskCounts | None:
    device = block_device()
    if device is None:
        return None
    fields = (device / "stat").read_text().split()
    return DiskCounts(reads=int(fields[0]), flushes=int(fields[15]))


def disk_use_bytes(directory: Path) -> int:
    return int(output_of("du", "--summarize", "--block-size=1", directory).split()[0])


def evict(directory: Path) -> None:
    """Drops the clean pages of a directory's files from the page cache."""
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def kept_evicted(directory: Path, cpu: int) -> Iterator[None]:
    """Evicts again and again from `cpu`, so that the server does not pay for it."""
    done = threading.Event()

    def keep_evicting() -> None:
        os.sched_setaffinity(threading.get_native_id(), {cpu})
        while not done.wait(EVICTION_PERIOD_SECONDS):
            evict(directory)

    os.sync()
    evict(directory)
    thread = threading.Thread(target=keep_evicting)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
