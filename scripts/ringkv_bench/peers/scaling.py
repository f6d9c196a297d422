"""More than one core: three replicas, and two shards."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from .. import servers
from ..load import Load, Result
from ..options import BLOB_BYTES
from ..process import HOST, Server
from ..servers import RedisServer, Ringkv, cluster_of
from .turns import TEN_TO_ONE, Bench, Group, awake, in_both_shapes, running, shape_of

QUORUM = in_both_shapes("quorum", 100)
CLUSTER = "cluster"
SHARDS = {"shards-get": 1, "shards-put": 0}
ONE_SHARD, TWO_SHARDS = "one shard", "two shards"
KEYS = 100_000
BLOB_KEYS = 50_000
QUORUM_SECONDS = 4
CLUSTER_SECONDS = 8
SHARDS_SECONDS = 2
FIRST_VALKEY_INDEX = 3
# `hz` sets how soon an idle server notices a timeout.
PRIMARY_SETTINGS = {"repl-diskless-sync-delay": "0", "hz": "500"}
NUDGE_SECONDS = 0.005
AT_QUORUM = "--consistency=quorum"


@contextmanager
def replicated_valkey(bench: Bench) -> Iterator[list[Server]]:
    primary = servers.valkey(bench.site, FIRST_VALKEY_INDEX, None, PRIMARY_SETTINGS)
    follow = {"replicaof": f"{HOST} {primary.port}"}
    group = [
        primary,
        *(servers.valkey(bench.site, FIRST_VALKEY_INDEX + i, None, follow) for i in (1, 2)),
    ]
    with ExitStack() as stack:
        for server in group:
            stack.enter_context(server)
        primary.wait_until(lambda: primary.ask("INFO replication").count(b"state=online") == 2)
        # A replica is sent nothing more until it has first acknowledged, within a second.
        Load(bench.options, 1, 100).preload([primary], "--wait-aof=2")
        yield list(group)
    for server in group:
        server.discard()


def keep_nudging(primary: RedisServer, seconds: float) -> None:
    """Has the replicas asked for their progress, with a WAIT that cannot be met.

    Unasked they report once a second, so all stands still whenever every client is waiting.
    """
    end = time.monotonic() + seconds + 0.1
    while time.monotonic() < end:
        primary.ask("WAIT 3 1")
        time.sleep(NUDGE_SECONDS)


def group_turn(
    bench: Bench, group: Sequence[Server], load: Load, seconds: float, flag: str
) -> Result:
    """Members that were stopped would take each other for dead, so they are left to settle."""
    first, *others = group
    nudge = partial(keep_nudging, first, seconds) if isinstance(first, RedisServer) else None
    result = load.measure(first, seconds, flag, *bench.flags(), others=others, meanwhile=nudge)
    for server in group:
        server.settle(0.2)
    return result


def quorum(bench: Bench, cells: list[str]) -> None:
    keys, seconds = bench.options.scaled(KEYS), bench.seconds(QUORUM_SECONDS)
    with ExitStack() as stack:
        groups: dict[str, tuple[Sequence[Server], str]] = {}
        if "ringkv" in bench.options.systems:
            groups["ringkv"] = stack.enter_context(cluster_of(3, bench.site)), AT_QUORUM
        if "valkey" in bench.options.systems:
            groups["valkey"] = stack.enter_context(replicated_valkey(bench)), "--wait-aof=1"
        for cell in cells:
            load = Load(bench.options, keys, 100, 0, *shape_of(cell))
            turns = {
                system: partial(group_turn, bench, group, load, seconds, flag)
                for system, (group, flag) in groups.items()
            }
            bench.take_turns(cell, turns)
    bench.explain(
        f"quorum: runs of {seconds:g} s of puts on {keys:,} keys. Three servers and the load share "
        "the machine's CPUs and disk, and costs are the sum over the three. ringkv has its "
        "defaults and writes at QUORUM, and each of its clients has a connection to each node. "
        "Valkey has two replicas, and each batch that a connection sends ends in one "
        "`WAIT 1 0` and one `WAITAOF 1 1 0`. Either way two of three copies are synced before a "
        "put counts. With `WAITAOF` alone Valkey can stall until its replicas' next report, up "
        "to a second later; the `WAIT`, `hz 500` and a further client that has the replicas asked "
        f"every {1000 * NUDGE_SECONDS:g} ms are there to spare it that."
    )


def cluster(bench: Bench, _: list[str]) -> None:
    seconds = bench.seconds(CLUSTER_SECONDS)
    load = Load(bench.options, bench.options.scaled(BLOB_KEYS), BLOB_BYTES, TEN_TO_ONE)
    with cluster_of(3, bench.site) as nodes:
        load.preload(nodes)
        for node in nodes:
            node.settle(0.3)
        turn = partial(group_turn, bench, nodes, load, seconds, AT_QUORUM)
        bench.take_turns(CLUSTER, {"ringkv": turn})
    bench.explain(
        f"cluster: runs of {seconds:g} s of the blob workload on {load.keys:,} keys, at QUORUM, "
        "closed-loop at 4x64. Three nodes with their defaults share the machine with the load."
    )


def shards(bench: Bench, cells: list[str]) -> None:
    keys, seconds = bench.options.scaled(KEYS), bench.seconds(SHARDS_SECONDS)
    nodes = {
        name: Ringkv(bench.site, index, bench.server_cpu, {"shards": str(index + 1)})
        for index, name in enumerate((ONE_SHARD, TWO_SHARDS))
    }

    def turn(node: Server, load: Load) -> Result:
        with awake(node):
            return load.measure(node, seconds, *bench.flags())

    with running(nodes):
        for node in nodes.values():
            with awake(node):
                Load(bench.options, keys, 100).preload([node])
        for cell in cells:
            shallow, deep = (bench.load(keys, 100, SHARDS[cell], (4, it)) for it in (64, 128))
            turns = {
                ONE_SHARD: partial(turn, nodes[ONE_SHARD], shallow),
                TWO_SHARDS: partial(turn, nodes[TWO_SHARDS], deep),
                f"{TWO_SHARDS}, half as deep": partial(turn, nodes[TWO_SHARDS], shallow),
            }
            bench.take_turns(cell, turns)
    bench.explain(
        f"shards: runs of {seconds:g} s on {keys:,} cached values of 100 B. Both shards share the "
        "server's CPU. Each shard has 4x64 requests in flight, so two have twice as many. With "
        "the same number in all (half as deep), each batch is half as large."
    )


GROUPS = [Group(QUORUM, quorum), Group([CLUSTER], cluster), Group(list(SHARDS), shards)]
