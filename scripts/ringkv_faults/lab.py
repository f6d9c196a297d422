"""Nodes on hosts of their own, joined by a bridge on which the clients also sit."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import count, product
from pathlib import Path
from typing import Self

from ringkv_bench.options import BenchError, output_of
from ringkv_bench.process import Server

SUBNET = "10.77.0"
PORT = 7400
FILTER = "add table ip faults; add chain ip faults in { type filter hook input priority 0; }"


def ip(line: str) -> None:
    output_of("ip", *line.split())


class Node(Server):
    ports_used = 0

    def __init__(self, program: Path, directory: Path, number: int, flags: list[str]) -> None:
        self.host, self.ip = f"host{number}", f"{SUBNET}.{number}"
        serve = [program, "serve", "--dir", directory, *flags]
        command = ["ip", "netns", "exec", self.host, *serve, f"--listen={self.ip}:{PORT}"]
        super().__init__(directory, PORT, None, command)
        self.address = f"{self.ip}:{PORT}"
        self.starts = 0

    def spawn(self) -> None:
        self.starts += 1
        super().spawn()

    def is_ready(self) -> bool:
        return self.log.read_text().count("ready node") == self.starts

    def nft(self, rules: str) -> None:
        output_of("ip", "netns", "exec", self.host, "nft", rules)


class Lab(ExitStack):
    """Leaving it ends its nodes and removes its hosts."""

    def __init__(self, binaries: Path, directory: Path) -> None:
        super().__init__()
        self.binaries = binaries
        self.directory = directory
        self.nodes: list[Node] = []
        self.numbers = count(1)

    def __enter__(self) -> Self:
        ip("link set lo up")
        ip("link add lab type bridge")
        self.callback(ip, "link delete lab")
        ip(f"address add {SUBNET}.254/24 dev lab")
        ip("link set lab up")
        return self

    def add_node(self, *flags: str, directory: Path | None = None) -> Node:
        number, join = next(self.numbers), []
        for first in self.nodes[:1]:
            join = [f"--join={first.address}", f"--secret-file={first.directory}/cluster.secret"]
        directory = directory or self.directory / f"node{number}"
        node = Node(self.binaries / "ringkv", directory, number, [*flags, *join])
        node.log = self.directory / f"node{number}.log"
        ip(f"netns add {node.host}")
        self.callback(ip, f"netns delete {node.host}")
        ip(f"link add {node.host} type veth peer name eth0 netns {node.host}")
        self.callback(ip, f"link delete {node.host}")
        ip(f"link set {node.host} master lab up")
        ip(f"-n {node.host} address add {node.ip}/24 dev eth0")
        for link in ("lo", "eth0"):
            ip(f"-n {node.host} link set {link} up")
        node.nft(FILTER)
        node.spawn()
        self.push(node)
        self.await_move(node, node.is_ready)
        self.nodes.append(node)
        if number == 1:
            # Nodes beyond loopback are secure, and every client here finds its credentials so.
            os.environ["RINGKV_TOKEN"] = (directory / "admin.token").read_text()
            os.environ["RINGKV_CA_FILE"] = str(directory / "ca.pem")
        return node

    def await_move(self, witness: Node, is_over: Callable[[], bool]) -> None:
        """A move is slow on a busy machine. It fails only by standing still for a whole wait."""
        percent = 0
        while not is_over():
            try:
                witness.wait_until(is_over)
            except BenchError as error:
                status = self.ringkv("status").stdout.decode() if self.nodes else ""
                before = percent
                percent = max(map(int, re.findall(r"(\d+)% done", status)), default=0)
                if percent <= before and not is_over():
                    raise BenchError(f"{error}\n{status}") from error

    def addresses(self) -> str:
        return ",".join(node.address for node in self.nodes)

    def cut(self, senders: Iterable[Node], receivers: Iterable[Node]) -> None:
        """Silently drops what the senders send to the receivers."""
        for sender, receiver in product(senders, receivers):
            receiver.nft(f"add rule ip faults in ip saddr {sender.ip} drop")

    def partition(self, side: list[Node]) -> None:
        rest = [node for node in self.nodes if node not in side]
        self.cut(side, rest)
        self.cut(rest, side)

    def heal(self) -> None:
        for node in self.nodes:
            node.nft("flush chain ip faults in")

    def ringkv(self, *words: str, value: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        command = [str(self.binaries / "ringkv"), *words, f"--addr={self.addresses()}"]
        return subprocess.run(command, input=value, capture_output=True, timeout=60)
