"""How ringkv, Kvrocks and Valkey are started, and how each says that it is ready."""

import http.client
import json
import shutil
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .options import BLOB_BYTES, Options, output_of, peer_program
from .process import HOST, Server

HTTP_TIMEOUT_SECONDS = 30
COMMAND_SECONDS_MAX = 1800
HTTP_PORT_OFFSET = 2
PORT_STEP = 10

KVROCKS_SETTINGS = {
    "rocksdb.write_options.sync": "yes",
    "rocksdb.compression": "no",
    "rocksdb.wal_ttl_seconds": "0",
    "rocksdb.wal_size_limit_mb": "0",
}
KVROCKS_READ_SETTINGS = {"rocksdb.block_size": "4096"}
KVROCKS_BLOB_SETTINGS = {"rocksdb.enable_blob_files": "yes", "enable-blob-cache": "yes"}
VALKEY_SETTINGS = {
    "save": "",
    "appendonly": "yes",
    "appendfsync": "always",
    "auto-aof-rewrite-percentage": "0",
}


@dataclass(frozen=True)
class Site:
    """Where one suite's servers keep their data and listen."""

    options: Options
    directory: Path
    first_port: int

    def place(self, name: str, index: int) -> tuple[Path, int]:
        return self.directory / name, self.first_port + index * PORT_STEP


def flags(settings: dict[str, str]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def in_words(settings: dict[str, str]) -> str:
    return ", ".join(f"`{name} {value or repr('')}`" for name, value in settings.items())


class Ringkv(Server):
    scheme = "ringkv"
    ports_used = 3

    def __init__(self, site: Site, index: int, cpu: int | None, settings: dict[str, str]) -> None:
        directory, port = site.place(f"node{index + 1}", index)
        self.program = site.options.program("ringkv")
        serve = [self.program, "serve", "--dir", directory, "--listen", f"{HOST}:{port}"]
        super().__init__(directory, port, cpu, [*serve, *filter(None, flags(settings))])

    def credentials(self) -> list[str]:
        return [f"--token-file={self.directory}/admin.token", f"--ca-file={self.directory}/ca.pem"]

    def credentials_if_needed(self) -> list[str]:
        return []

    def http(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(
            HOST, self.port + HTTP_PORT_OFFSET, timeout=HTTP_TIMEOUT_SECONDS
        )

    def serves(self, path: str) -> bool:
        try:
            with closing(self.http()) as connection:
                connection.request("GET", path)
                return connection.getresponse().status == 200
        except OSError:
            return False

    def is_ready(self) -> bool:
        if self.serves("/ready"):
            return True
        # A join takes a while, and asking often would itself disturb the load.
        time.sleep(0.1 if self.serves("/health") else 0)
        return self.serves("/ready")

    def ask(self, command: str, *arguments: str) -> str:
        words = [command, *arguments, "--addr", self.address, *self.credentials_if_needed()]
        return output_of(self.program, *words, timeout_seconds=COMMAND_SECONDS_MAX)

    def nodes(self) -> list[dict[str, Any]]:
        return list(json.loads(self.ask("status", "--json"))["nodes"])


class SecureRingkv(Ringkv):
    def __init__(
        self, site: Site, index: int, cpu: int | None, settings: dict[str, str] | None = None
    ) -> None:
        super().__init__(site, index, cpu, {"secure": ""} | (settings or {}))

    def http(self) -> http.client.HTTPConnection:
        context = ssl.create_default_context(cafile=self.directory / "ca.pem")
        port = self.port + HTTP_PORT_OFFSET
        return http.client.HTTPSConnection(
            HOST, port, timeout=HTTP_TIMEOUT_SECONDS, context=context
        )

    def credentials_if_needed(self) -> list[str]:
        return self.credentials()

    def is_ready(self) -> bool:
        return "ready node" in self.log.read_text()


class RedisServer(Server):
    scheme = "redis"

    def ask(self, command: str) -> bytes:
        """The start of the reply."""
        with socket.create_connection((HOST, self.port), timeout=5) as connection:
            connection.sendall(command.encode() + b"\r\n")
            return connection.recv(4096)

    def is_ready(self) -> bool:
        try:
            return self.ask("PING").startswith(b"+PONG")
        except OSError:
            return False


def redis_server(
    site: Site, index: int, cpu: int | None, program: str, settings: dict[str, str]
) -> RedisServer:
    directory, port = site.place(f"{program}{index}", index)
    where = {"bind": HOST, "port": str(port), "dir": str(directory)}
    return RedisServer(directory, port, cpu, [peer_program(program), *flags(where | settings)])


def kvrocks(site: Site, cpu: int, value_bytes: int, settings: dict[str, str]) -> RedisServer:
    blobs = KVROCKS_BLOB_SETTINGS if value_bytes >= BLOB_BYTES else {}
    return redis_server(site, 1, cpu, "kvrocks", KVROCKS_SETTINGS | blobs | settings)


def valkey(site: Site, index: int, cpu: int | None, settings: dict[str, str]) -> RedisServer:
    return redis_server(site, index, cpu, "valkey-server", VALKEY_SETTINGS | settings)


def wait_healthy(nodes: list[Ringkv]) -> None:
    """Waits until every node sees all of them as healthy members."""
    expected = [("HEALTHY", "MEMBER")] * len(nodes)
    for node in nodes:

        def sees_all(node: Ringkv = node) -> bool:
            return [(seen["health"], seen["ownership"]) for seen in node.nodes()] == expected

        node.wait_until(sees_all)


def joining(member: Ringkv) -> dict[str, str]:
    return {"join": member.address, "secret-file": str(member.directory / "cluster.secret")}


@contextmanager
def cluster_of(
    count: int, site: Site, settings: dict[str, str] | None = None
) -> Iterator[list[Ringkv]]:
    """A cluster whose nodes share the machine's CPUs."""
    with ExitStack() as stack:
        first = stack.enter_context(Ringkv(site, 0, None, settings or {}))
        join = joining(first) | (settings or {})
        nodes = [
            first,
            *(stack.enter_context(Ringkv(site, i, None, join)) for i in range(1, count)),
        ]
        wait_healthy(nodes)
        yield nodes
    for node in nodes:
        shutil.rmtree(node.directory)
        node.log.unlink()
