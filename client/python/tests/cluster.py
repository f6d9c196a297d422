"""Real nodes on loopback, from the program that RINGKV_BINARY names.

As a program, it runs a command while RINGKV_TEST_ADDR names a node.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BINARY = os.environ.get("RINGKV_BINARY", TARGET / "debug/ringkv")
HOST = "127.0.0.1"
PATIENCE_SECONDS = 60


def eventually(attempt):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := attempt()):
        assert time.monotonic() < deadline, f"{attempt} never held"
        time.sleep(0.01)
    return result


def free_address():
    """Of three ports in a row, below those that outgoing connections take."""

    def attempt():
        first = random.randrange(20_000, 27_000, 10)
        with suppress(OSError):
            for port in range(first, first + 3):
                socket.create_server((HOST, port)).close()
            return f"{HOST}:{first}"

    return eventually(attempt)


class Node:
    def __init__(self, directory, *flags):
        self.directory, self.address = directory, free_address()
        self.log = directory.with_suffix(".log")
        serve = ["serve", "--dir", directory, "--listen", self.address, "--shards=1", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([BINARY, *serve], stdout=log, stderr=log)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return "ready node" in self.log.read_text()

    def ask(self, *words):
        command = [BINARY, *words, "--addr", self.address]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def sees(self, count):
        nodes = json.loads(self.ask("status", "--json"))["nodes"]
        return [(it["health"], it["ownership"]) for it in nodes] == [("HEALTHY", "MEMBER")] * count

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def sockets(self):
        """The bytes that wait unread in each connection to its client port."""
        port = int(self.address.rpartition(":")[2])
        lines = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        ours = (it for it in lines if it[1] == f"0100007F:{port:04X}" and it[3] == "01")
        return [int(fields[4].partition(":")[2], 16) for fields in ours]

    def has_unread_request(self):
        return any(self.sockets())


@contextmanager
def cluster(count, *flags):
    TARGET.mkdir(exist_ok=True)
    with ExitStack() as stack:
        directory, nodes = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=TARGET))), []
        for number in range(count):
            secret = directory / "node0/cluster.secret"
            join = ["--join", nodes[0].address, "--secret-file", secret] if nodes else []
            nodes.append(Node(directory / f"node{number}", "--memory=256MiB", *flags, *join))
            stack.callback(nodes[-1].kill)
            eventually(nodes[-1].is_ready)
        if count > 1:
            eventually(lambda: all(node.sees(count) for node in nodes))
        yield nodes


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with cluster(1) as [node]:
        environment = os.environ | {"RINGKV_TEST_ADDR": node.address}
        sys.exit(subprocess.run(sys.argv[1:], env=environment).returncode)
