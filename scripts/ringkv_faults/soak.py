"""Every feature at once, for long: faults, moves, backups and all kinds of table, over TLS.

The first node is never killed or drained, so that a leak has time to show in it.
"""

import json
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .kinds import Kinds
from .lab import Lab, Node
from .scenarios import FAULTS, Settings, checked_history, inflict, require

NODES = 4
MEMORY_MIB = 256
NODE_FLAGS = (f"--memory={MEMORY_MIB}MiB", "--repair-interval=30s")
# The same keys are written over and over, so the data does not grow but the files turn over.
CHURN_FLAGS = ("--preload", "--keys=10000", "--value-size=4096", "--reads=0.5", "--rate=500")
# Beside those of files that exist, which follow the data.
DESCRIPTORS_MAX = 128
DISK_MIB_MAX = 768
FAULTS_PER_ROUND = 4


class Use(NamedTuple):
    memory_mib: int
    descriptors: int
    disk_mib: int


def use_of(node: Node) -> Use:
    sizes = []
    for path in node.directory.rglob("*"):
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_blocks * 512)
    descriptors = 0
    for link in Path(f"/proc/{node.child.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            descriptors += not link.readlink().exists()
    return Use(node.peak_resident_bytes() >> 20, descriptors, sum(sizes) >> 20)


@contextmanager
def churn(lab: Lab, seconds: float) -> Iterator[None]:
    target, duration = f"--target=ringkv://{lab.nodes[0].address}", f"--duration={seconds:.0f}s"
    command = [str(lab.binaries / "ringkv-loadgen"), target, duration, "--json", *CHURN_FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
        try:
            # It gives up if a fault meets it before it has connected.
            insist(lab, "get", "key:000000000000")
            yield
            result = json.loads(load.communicate()[0])
        finally:
            load.kill()
    require(result["wrong_values"] + result["stale_reads"] == 0, f"all reads are right: {result}")


def insist(lab: Lab, *words: str) -> None:
    """A node that has just come back may be held DOWN for a moment more."""
    lab.nodes[0].wait_until(lambda: lab.ringkv(*words).returncode == 0)


def turn_over(lab: Lab, chance: random.Random) -> None:
    """A node joins, and the oldest but one leaves while others are harmed."""
    start = time.monotonic()
    lab.add_node(f"--shards={chance.choice((1, 2))}", *NODE_FLAGS)
    print(f"soak: a node joined in {time.monotonic() - start:.0f} s", flush=True)
    leaver = lab.nodes[1]
    insist(lab, "node", "drain", leaver.address, "--detach")
    inflict(lab, chance.choice(FAULTS), chance, lab.nodes[2:])
    lab.await_move(lab.nodes[0], lambda: leaver.child.poll() is not None)
    require(leaver.child.returncode == 0, "a drained node exits cleanly")
    lab.nodes.remove(leaver)
    shutil.rmtree(leaver.directory)


def back_up(lab: Lab) -> None:
    backup = lab.directory / "backup"
    insist(lab, "backup", str(backup), "--parts=4")
    verified = subprocess.run(
        [lab.binaries / "ringkv", "backup", backup, "--verify"], stdout=subprocess.DEVNULL
    )
    require(verified.returncode == 0, "the backup is whole")
    shutil.rmtree(backup)


def soak(lab: Lab, settings: Settings) -> str:
    for _ in range(NODES):
        lab.add_node("--shards=1", *NODE_FLAGS)
    kinds, chance = Kinds(lab), random.Random(settings.seed)
    verdicts: list[str] = []
    uses: list[Use] = []
    with checked_history(lab, verdicts), kinds.writing(), churn(lab, settings.seconds):
        end = time.monotonic() + settings.seconds
        while time.monotonic() < end:
            for fault in chance.sample(FAULTS, FAULTS_PER_ROUND):
                inflict(lab, fault, chance, lab.nodes[1:])
                time.sleep(chance.uniform(0.5, 2))
            turn_over(lab, chance)
            back_up(lab)
            uses.append(use_of(lab.nodes[0]))
            print(f"soak: after round {len(uses)} the first node has {uses[-1]}", flush=True)
            limits = Use(MEMORY_MIB, DESCRIPTORS_MAX, DISK_MIB_MAX)
            for use in map(use_of, lab.nodes):
                is_within = all(used <= limit for used, limit in zip(use, limits, strict=True))
                require(is_within, f"{use} is within {limits}")
    return f"{len(uses)} rounds; {verdicts[0]}; {kinds.check()}"
