"""Each scenario raises on a broken promise, and otherwise says what it saw."""

import json
import random
import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection

from ringkv_bench.options import BenchError, output_of

from .lab import Lab, Node

REFUSED = 3
FAULTS = ("kill", "kill all", "stop", "freeze", "partition", "one-way cut", "compact")
# From a hiccup to long enough for a node to be found DOWN.
SPELL_SECONDS = (0.1, 0.5, 2, 8)
DISK_MIB = 512
BALLAST_MIB = 192


@dataclass(frozen=True)
class Settings:
    seconds: float
    seed: int
    is_real_root: bool


def require(holds: object, what: str) -> None:
    if not holds:
        raise BenchError(f"it is not so that {what}")


def inflict(lab: Lab, fault: str, chance: random.Random, among: list[Node]) -> None:
    victims = among if fault == "kill all" else chance.sample(among, chance.choice((1, 2)))
    if fault == "partition":
        lab.partition(victims)
    elif fault == "one-way cut":
        sides = [victims, [node for node in lab.nodes if node not in victims]]
        chance.shuffle(sides)
        lab.cut(*sides)
    elif fault == "compact":
        lab.ringkv("compact")
    else:
        for node in victims:
            {"freeze": Node.freeze, "stop": Node.stop}.get(fault, Node.kill)(node)
    time.sleep(chance.choice(SPELL_SECONDS[: 2 if fault in ("kill all", "compact") else None]))
    lab.heal()
    for node in victims:
        if fault in ("kill", "kill all", "stop"):
            node.start()
        node.resume()


@contextmanager
def checked_history(lab: Lab, verdicts: list[str]) -> Iterator[None]:
    """Six clients work meanwhile. All must be healed by its end."""
    command = [str(lab.binaries / "ringkv-history"), lab.addresses()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as load:
        try:
            yield
            verdicts.append(load.communicate()[0].decode().strip())
        finally:
            load.kill()
    require(load.returncode == 0, "the history is linearizable and the replicas converged")
    for node in lab.nodes:
        node.require_alive()


def storm(lab: Lab, settings: Settings) -> str:
    for shards in (1, 2, 1, 3, 1):
        lab.add_node(f"--shards={shards}", "--memory=256MiB", "--repair-interval=10s")
    chance, inflicted = random.Random(settings.seed), Counter[str]()
    verdicts: list[str] = []
    with checked_history(lab, verdicts):
        end = time.monotonic() + settings.seconds
        while time.monotonic() < end:
            for fault in chance.sample(FAULTS, len(FAULTS)):
                time.sleep(chance.uniform(0.5, 2))
                inflict(lab, fault, chance, lab.nodes)
                inflicted[fault] += 1
    return f"{verdicts[0]}; faults: {dict(inflicted)}"


def exposed(lab: Lab, _: Settings) -> str:
    node = lab.add_node("--shards=1", "--memory=128MiB")
    require(lab.ringkv("put", "k", "v").returncode == 0, "the admin token may write")
    get = [str(lab.binaries / "ringkv"), "get", "k", f"--addr={node.address}"]
    for given in ([], [f"--ca-file={node.directory}/ca.pem"]):
        stranger = subprocess.run([*get, *given], env={}, capture_output=True, timeout=60)
        require((stranger.returncode, stranger.stdout) == (REFUSED, b""), "a stranger is refused")
    trust = ssl.create_default_context(cafile=node.directory / "ca.pem")

    def status(connection: HTTPConnection, path: str) -> int:
        with closing(connection):
            connection.request("GET", path)
            return connection.getresponse().status

    paths = {"/health": 200, "/ready": 200, "/kv/k": 401, "/scan/k": 401, "/metrics": 401, "/": 401}
    for path, expected in paths.items():
        secure = HTTPSConnection(node.ip, node.port + 2, timeout=60, context=trust)
        require(status(secure, path) == expected, f"{path} gives a stranger {expected}")
        plain = HTTPConnection(node.ip, node.port + 2, timeout=60)
        require(status(plain, path) == 400, f"{path} is refused without TLS")
    return "with no flags, a stranger got /health and /ready over TLS, and nothing else"


def sloppy(lab: Lab, _: Settings) -> str:
    for _node in range(5):
        lab.add_node("--shards=1", "--memory=128MiB")
    addresses = lab.ringkv("locate", "k").stdout.decode().split()
    owners = [node for node in lab.nodes if node.address in addresses]
    holders = [node for node in lab.nodes if node not in owners[:2]]
    lab.partition(owners[:2])
    # The client is cut off from the two as well.
    for owner in owners[:2]:
        owner.nft("add rule ip faults in drop")

    strict = lab.ringkv("put", "k", "strict", "--timeout=3s")
    require(strict.returncode == REFUSED, f"QUORUM is refused: {strict.stderr!r}")
    put = lab.ringkv("put", "k", "v", "--consistency=sloppy-quorum", "--json")
    require(json.loads(put.stdout)["sloppy"], f"SLOPPY_QUORUM succeeds: {put.stderr!r}")
    for holder in holders:
        holder.kill()
        holder.start()
    lab.heal()
    healed = time.monotonic()
    for owner in owners:

        def has_it(owner: Node = owner) -> bool:
            return lab.ringkv("get", "k", f"--replica={owner.address}").stdout == b"v"

        owner.wait_until(has_it)
    return f"all owners had the write {time.monotonic() - healed:.1f} s after the healing"


def full_disk(lab: Lab, settings: Settings) -> str:
    disk, image = lab.directory / "disk", lab.directory / "image"
    disk.mkdir()
    # Only root may mount an image.
    if settings.is_real_root:
        output_of("mkfs.ext4", "-q", "-m", "0", image, f"{DISK_MIB}M")
        output_of("mount", "-o", "loop", image, disk)
    else:
        output_of("mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}M", "none", disk)
    lab.callback(output_of, "umount", "--lazy", disk)
    output_of("fallocate", f"--length={BALLAST_MIB}MiB", disk / "ballast")
    node = lab.add_node("--shards=1", "--memory=256MiB", directory=disk / "node")

    def value(number: int) -> bytes:
        return random.Random(number).randbytes(2 << 20)

    stored, warned_at = 0, None
    while (put := lab.ringkv("put", str(stored), value=value(stored))).returncode == 0:
        stored += 1
        if warned_at is None and b"disk" in lab.ringkv("status").stdout.partition(b"warning")[2]:
            warned_at = stored
    require(put.returncode == REFUSED and b"is full" in put.stderr, f"it refuses: {put.stderr!r}")
    require(warned_at is not None and warned_at < stored, "status warns beforehand")

    # Another program takes the last of the space.
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/rest", "bs=64k"], capture_output=True)
    node.kill()
    node.start()
    for number in range(stored):
        require(lab.ringkv("get", str(number)).stdout == value(number), f"row {number} is intact")
    require(lab.ringkv("get", str(stored)).returncode == 1, "the refused row is absent")
    for name in ("ballast", "rest"):
        (disk / name).unlink()
    freed = time.monotonic()
    node.wait_until(lambda: lab.ringkv("put", "more", value=value(0)).returncode == 0)
    return (
        f"on {'ext4' if settings.is_real_root else 'tmpfs'}, status warned after {warned_at} rows "
        f"and writes were refused after {stored}; all were read after a crash on it, and "
        f"writes resumed {time.monotonic() - freed:.1f} s after space was freed"
    )
