"""A server process: started and signalled by pid, and measured through /proc."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from .machine import proc_field
from .options import BenchError

HOST = "127.0.0.1"
PORT_SECONDS_MAX = 5
START_SECONDS_MAX = 120
STOP_SECONDS_MAX = 120
SETTLE_SECONDS_MAX = 900
QUIET_CPU_SHARE = 0.1
QUIET_BYTES_PER_SECOND = 1 << 20


def pinned(cpu: int | None, command: Sequence[object]) -> list[str]:
    prefix = [] if cpu is None else ["taskset", "-c", str(cpu)]
    return prefix + [str(word) for word in command]


def require_free(port: int) -> None:
    """Keeps the load away from a server that this run did not start.

    A killed node's ports stay bound for a moment, until the kernel has torn down its io_uring.
    """
    deadline = time.monotonic() + PORT_SECONDS_MAX
    while True:
        try:
            return socket.create_server((HOST, port)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise BenchError(f"port {port} is in use; choose others with --port") from error
            time.sleep(0.005)


class Server:
    """Running from `start` until `kill`, `stop` or the end of its `with` block."""

    scheme: str
    ports_used = 1

    def __init__(
        self, directory: Path, port: int, cpu: int | None, command: Sequence[object]
    ) -> None:
        self.directory = directory
        self.port = port
        self.address = f"{HOST}:{port}"
        self.command = pinned(cpu, command)
        self.log = directory.with_suffix(".log")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def is_ready(self) -> bool:
        raise NotImplementedError

    def spawn(self) -> None:
        for port in range(self.port, self.port + self.ports_used):
            require_free(port)
        self.directory.mkdir(exist_ok=True)
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def start(self) -> None:
        self.spawn()
        try:
            self.wait_until(self.is_ready)
        except BaseException:
            self.kill()
            raise

    def wait_until(self, condition: Callable[[], bool], pause_seconds: float = 0.01) -> None:
        deadline = time.monotonic() + START_SECONDS_MAX
        while not condition():
            self.require_alive()
            if time.monotonic() > deadline:
                raise self.failure(f"did not serve within {START_SECONDS_MAX} s")
            time.sleep(pause_seconds)

    def require_alive(self) -> None:
        if self.child.poll() is not None:
            raise self.failure(f"ended with status {self.child.returncode}")

    def failure(self, what: str) -> BenchError:
        tail = self.log.read_text(errors="replace").splitlines()[-20:]
        return BenchError("\n".join([f"{self.directory.name} {what}. Its log ends:", *tail]))

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def discard(self) -> None:
        """Ends it for good, and leaves the disk nothing to do during the next run."""
        self.kill()
        shutil.rmtree(self.directory)
        self.log.unlink()
        os.sync()

    def stop(self) -> None:
        self.child.terminate()
        self.child.wait(STOP_SECONDS_MAX)

    def freeze(self) -> None:
        self.child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.child.send_signal(signal.SIGCONT)

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        self.require_alive()
        # The id that clock_getcpuclockid gives. /proc counts only hundredths of a second.
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def written_bytes(self) -> int:
        self.require_alive()
        return int(proc_field(f"/proc/{self.child.pid}/io", "write_bytes"))

    def peak_resident_bytes(self) -> int:
        self.require_alive()
        return int(proc_field(f"/proc/{self.child.pid}/status", "VmHWM").split()[0]) * 1024

    def settle(self, quiet_seconds: float = 1) -> None:
        """Waits for flushes and compactions to end, by their CPU time and disk writes."""
        deadline = time.monotonic() + SETTLE_SECONDS_MAX
        while time.monotonic() < deadline:
            cpu, written = self.cpu_seconds(), self.written_bytes()
            time.sleep(quiet_seconds)
            if (
                self.cpu_seconds() - cpu < QUIET_CPU_SHARE * quiet_seconds
                and self.written_bytes() - written < QUIET_BYTES_PER_SECOND * quiet_seconds
            ):
                return
        raise self.failure(f"was still busy {SETTLE_SECONDS_MAX} s after its load ended")
