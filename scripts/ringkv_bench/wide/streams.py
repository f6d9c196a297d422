"""Gets and puts from ringkv-loadgen, by size and by connections."""

import resource
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..load import Load
from ..options import size_name
from ..servers import Ringkv
from .sheet import Sheet

SIZES = (16, 100, 1 << 10, 10 << 10, 100 << 10, 1 << 20)
CONNECTIONS = (1, 10, 100, 1000, 5000)
KEYS_MAX = 20_000
DATA_BYTES_MAX = 100 << 20
READS = {"get": 1, "put": 0}


def interfaces(sheet: Sheet) -> Iterator[tuple[str, Ringkv]]:
    for name in ("native", "TLS", "HTTP"):
        with sheet.node(secure=name == "TLS") as node:
            yield name, node


def preloaded(sheet: Sheet, interface: str, node: Ringkv, size: int) -> Load:
    keys = min(KEYS_MAX, DATA_BYTES_MAX // size)
    load = Load(sheet.options, keys, size, 1, 4, 16, sheet.client_cpu)
    load.run([node], 0, "--preload", *node.credentials_if_needed())
    node.settle(0.1)
    # HTTP/1.1 serves a connection's requests one after another.
    return (
        replace(load, over_http=True, connections=64, pipeline=1) if interface == "HTTP" else load
    )


def sizes(sheet: Sheet) -> None:
    for interface, node in interfaces(sheet):
        for size in SIZES:
            load = preloaded(sheet, interface, node, size)
            for operation, reads in READS.items():
                name = (
                    f"{interface} {load.connections}x{load.pipeline} {operation} {size_name(size)}"
                )
                sheet.stream(name, node, replace(load, reads=reads))


def connections(sheet: Sheet) -> None:
    # The usual soft limit is 1,024 descriptors, and the node and the load inherit this one.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for interface, node in interfaces(sheet):
        load = preloaded(sheet, interface, node, 100)
        for count in CONNECTIONS:
            load = replace(load, connections=count, pipeline=1)
            connect = partial(load.run, [node], 0, *node.credentials_if_needed())
            # The first time, the node also faults in memory that later connections reuse.
            connect()
            node.settle(0.05)
            before = node.cpu_seconds()
            sheet.once(f"{interface} {count}x1 connect", [node], count, 0, connect)
            opening = node.cpu_seconds() - before
            for operation, reads in READS.items():
                name = f"{interface} {count}x1 {operation}"
                sheet.stream(name, node, replace(load, reads=reads), less=opening)
