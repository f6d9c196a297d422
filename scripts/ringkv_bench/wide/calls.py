"""Each operation through the Rust clients, HTTP and the command line.

ringkv-calls makes a table for each operation, and fills those that are read.
"""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from statistics import quantiles

from ..load import Meter
from ..options import BenchError, size_name
from ..process import pinned
from ..servers import Ringkv, SecureRingkv
from .sheet import Sheet

ROWS = 50
KEYS = 2000
SIZE = 100
VALUE = "v" * SIZE
BATCH = [{"sort": f"{row:08}", "value": VALUE} for row in range(ROWS)]
# The size of each one's values, and how many it has.
OPERATIONS = {
    "get": (SIZE, 1),
    "put": (SIZE, 1),
    "put-ttl": (SIZE, 1),
    "put-indexed": (SIZE, 1),
    "delete": (0, 1),
    "get-many": (SIZE, ROWS),
    "batch": (SIZE, ROWS),
    "scan": (SIZE, ROWS),
    "lookup": (SIZE, ROWS),
    "merge": (SIZE, 1),
    "increment": (0, 1),
    "add-member": (0, 1),
}
CLIENTS = {
    "async x1": ["--callers=1"],
    "async x64": ["--callers=64"],
    "blocking x1": ["--callers=1", "--blocking"],
    "blocking x16": ["--callers=16", "--blocking"],
}
OTHER_SIZES = (10, 10 << 10, 1 << 20)


def token_of(node: Ringkv) -> str:
    is_secure = isinstance(node, SecureRingkv)
    return (node.directory / "admin.token").read_text().strip() if is_secure else ""


def environment(node: Ringkv) -> dict[str, str]:
    secure = {"RINGKV_TOKEN": token_of(node), "RINGKV_CA_FILE": str(node.directory / "ca.pem")}
    own = {name: value for name, value in os.environ.items() if name not in secure}
    return own | secure if token_of(node) else own


def calls_command(sheet: Sheet, node: Ringkv, operation: str, seconds: float) -> list[str]:
    flags = [f"--addr={node.address}", f"--duration={round(seconds * 1000)}ms"]
    return pinned(sheet.client_cpu, [sheet.options.program("ringkv-calls"), operation, *flags])


def through_rust(sheet: Sheet, node: Ringkv, client: str, operation: str, size: int) -> None:
    command = calls_command(sheet, node, operation, sheet.seconds)
    command += [f"--value-size={size}", *CLIENTS[client]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(node)) as child:
        assert child.stdout
        # Its first line comes once the rows are written.
        child.stdout.readline()
        meter, figures = Meter([node]), child.stdout.read()
    if child.returncode != 0:
        raise node.failure(f"made ringkv-calls {operation} end with status {child.returncode}")
    name = f"{'TLS ' if token_of(node) else ''}{client} {operation}"
    name += "" if size in (0, SIZE) else f" {size_name(size)}"
    sheet.add(name, meter, json.loads(figures), size, OPERATIONS[operation][1])


def rust(sheet: Sheet) -> None:
    for secure, clients in ((False, list(CLIENTS)), (True, ["async x64"])):
        for client in clients:
            with sheet.node(secure) as node:
                for operation, (size, _) in OPERATIONS.items():
                    through_rust(sheet, node, client, operation, size)
                for size in () if client.endswith("x1") else OTHER_SIZES:
                    for operation in ("get", "put"):
                        through_rust(sheet, node, client, operation, size)


def table_of(operation: str) -> str:
    return f"calls-{operation.replace('-', '')}"


def any_key() -> str:
    return f"key:{random.randrange(KEYS):012}"


def one_at_a_time(sheet: Sheet, node: Ringkv, interface: str, call: Callable[[str], None]) -> None:
    for operation, (size, rows) in OPERATIONS.items():
        prepare = calls_command(sheet, node, operation, 0)
        if subprocess.run(prepare, stdout=subprocess.DEVNULL, env=environment(node)).returncode:
            raise node.failure(f"made ringkv-calls {operation} fail")
        meter, start = Meter([node]), time.monotonic()
        micros: list[float] = []
        while (began := time.monotonic()) < start + sheet.seconds or len(micros) < 2:
            call(operation)
            micros.append(1e6 * (time.monotonic() - began))
        percentiles = quantiles(micros, n=100, method="inclusive")
        result = {"ops": len(micros), "ops_per_second": len(micros) / (began - start)}
        result |= {"p50_us": percentiles[49], "p99_us": percentiles[98]}
        sheet.add(f"{interface} {operation}", meter, result, size, rows)


def http_call(connection: HTTPConnection, token: str, operation: str) -> None:
    key, table = any_key(), f"table={table_of(operation)}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send(method: str, path: str, body: str | None, *statuses: int) -> str | None:
        connection.request(method, path, body.encode() if body else None, headers)
        response = connection.getresponse()
        text = response.read()
        if response.status not in statuses:
            raise BenchError(f"{method} {path} gave {response.status}: {text!r}")
        return response.getheader("Ringkv-Context")

    row = f"/kv/{key}?{table}"
    if operation == "merge" and (context := send("GET", row, None, 200, 300, 404)):
        headers["Ringkv-Context"] = context
    if operation == "get-many":
        keys = [{"key": any_key()} for _ in range(ROWS)]
        send("POST", f"/get?{table}", json.dumps({"keys": keys}), 200)
    elif operation == "batch":
        send("POST", f"/batch/{key}?{table}", json.dumps({"rows": BATCH}), 204)
    else:
        method, path = {
            "get": ("GET", row),
            "put": ("PUT", row),
            "put-ttl": ("PUT", f"{row}&ttl=1h"),
            "put-indexed": ("PUT", f"{row}&index=term={key}"),
            "delete": ("DELETE", row),
            "scan": ("GET", f"/scan/{key}?{table}&limit={ROWS}"),
            "lookup": ("GET", f"/lookup/term/{key}?{table}&limit={ROWS}"),
            "merge": ("PUT", row),
            "increment": ("POST", f"/incr/{key}?{table}"),
            "add-member": ("POST", f"/set/{key}?{table}&add={random.randrange(20)}"),
        }[operation]
        send(method, path, VALUE if method == "PUT" else None, 200, 204)


def http(sheet: Sheet) -> None:
    for interface in ("HTTP", "HTTPS"):
        with sheet.node(interface == "HTTPS") as node, closing(node.http()) as connection:
            one_at_a_time(sheet, node, interface, partial(http_call, connection, token_of(node)))


def cli_call(node: Ringkv, operation: str) -> None:
    key = any_key()

    def run(*words: str, lines: str = "", may_be_absent: bool = False) -> str:
        command = [
            str(node.program),
            *words,
            f"--table={table_of(operation)}",
            f"--addr={node.address}",
        ]
        done = subprocess.run(
            command, input=lines, capture_output=True, text=True, errors="replace"
        )
        if done.returncode not in (0, int(may_be_absent)):
            raise BenchError(f"ringkv {words[0]} ended with {done.returncode}: {done.stderr}")
        return done.stdout

    seen = run("get", key, "--json", may_be_absent=True) if operation == "merge" else ""
    words = {
        "get": ["get", key],
        "put": ["put", key, VALUE],
        "put-ttl": ["put", key, VALUE, "--ttl=1h"],
        "put-indexed": ["put", key, VALUE, f"--index=term={key}"],
        "delete": ["delete", key],
        "get-many": ["mget", *(any_key() for _ in range(ROWS))],
        "batch": ["batch", key],
        "scan": ["scan", key, f"--limit={ROWS}"],
        "lookup": ["lookup", "term", key, f"--limit={ROWS}"],
        "merge": [
            "put",
            key,
            VALUE,
            *([f"--context={json.loads(seen)['context']}"] if seen else []),
        ],
        "increment": ["incr", key],
        "add-member": ["set", "add", key, str(random.randrange(20))],
    }[operation]
    run(*words, lines="\n".join(map(json.dumps, BATCH)) if operation == "batch" else "")


def cli(sheet: Sheet) -> None:
    with sheet.node() as node:
        one_at_a_time(sheet, node, "CLI", partial(cli_call, node))
