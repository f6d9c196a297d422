"""The command line of `scripts/bench`."""

import argparse
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar

from . import (
    cluster,
    costs,
    engine,
    files,
    healing,
    ledger,
    metrics,
    moves,
    overload,
    peers,
    python,
    tls,
    wide,
)
from .machine import scratch
from .options import PEERS_VARIABLE, SYSTEMS, BenchError, Options, build
from .report import RESULTS
from .servers import Site

SUITES = {
    "peers": peers.run,
    "cluster": cluster.run,
    "files": files.run,
    "engine": engine.run,
    "overload": overload.run,
    "healing": healing.run,
    "ledger": ledger.run,
    "moves": moves.run,
    "costs": costs.run,
    "tls": tls.run,
    "metrics": metrics.run,
    "wide": wide.run,
    "python": python.run,
}
FIRST_PORT = 27400
QUICK: dict[str, Any] = {"seconds": 2, "repeats": 1, "scale": 0.5}

Number = TypeVar("Number", int, float)


def positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError("must be above zero")
        return kind(text)

    return number


def one_of(names: tuple[str, ...], text: str) -> str:
    if text not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
    return text


def systems(text: str) -> tuple[str, ...]:
    chosen = {one_of(SYSTEMS, name) for name in text.split(",")}
    return tuple(system for system in SYSTEMS if system in chosen)


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Builds ringkv, starts it and its peers on loopback, measures them and writes "
        "bench-results/. Exits with 1 if a target is missed, and 2 if a suite cannot run.",
        epilog=f"Kvrocks and Valkey go in target/peers, or the prefix named by {PEERS_VARIABLE}.",
    )
    result.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        type=lambda text: one_of(tuple(SUITES), text),
        help=f"any of {', '.join(SUITES)} (default: all)",
    )
    result.add_argument(
        "--port",
        type=positive(int),
        default=FIRST_PORT,
        help="the first of 60 ports to listen on (default: %(default)s)",
    )
    add = result.add_argument_group(
        "partial runs",
        "With any of these, results are printed and bench-results/ is left alone.",
        argument_default=argparse.SUPPRESS,
    ).add_argument
    add("--quick", action="store_true", help="the headline ratios (peers), in under five minutes")
    add("--into", type=Path, metavar="DIR", help="write the pages, data and plots to DIR")
    add("--binaries", type=Path, metavar="DIR", help="use the binaries in DIR and build nothing")
    add("--systems", type=systems, help=f"peers: some of {','.join(SYSTEMS)}")
    add(
        "--cells",
        type=lambda text: tuple(text.split(",")),
        help="peers: names from its page or their words, as put-100B-64x1, uncached-10KB or tail; "
        "cluster: idle,steady,kill,freeze; "
        "engine, overload: a value size; healing: detect,load,hints,repair,drift,tail; "
        "ledger: steady,burst,peak,scan,deleted,lookup,import,ycsb; moves: tour,stream; "
        f"wide: {','.join(wide.CELLS)}",
    )
    add("--seconds", type=positive(float), help="the length of every timed run")
    add("--repeats", type=positive(int), help="peers: runs per median")
    add("--rate", type=positive(int), help="cluster, healing: requests a second")
    add(
        "--scale",
        type=positive(float),
        help="the share of the full data size",
    )
    add("--files", type=Path, metavar="DIR", help="files: the directory to store")
    return result


def main() -> int:
    arguments = vars(parser().parse_args())
    is_quick = arguments.get("quick", False)
    suites = arguments.pop("suites") or (["peers"] if is_quick else list(SUITES))
    port = arguments.pop("port")
    is_partial = bool(arguments)
    into = arguments.pop("into", None if is_partial else RESULTS)
    options = Options(**((QUICK if is_quick else {}) | arguments))
    # Unwinding is what stops the servers and removes their data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    all_met = True
    try:
        if options.binaries is None:
            build()
        for suite in suites:
            with scratch() as directory:
                report = SUITES[suite](Site(options, directory, port))
            command = shlex.join(["scripts/bench", *(sys.argv[1:] if is_partial else [suite])])
            report.publish(suite, command, into)
            all_met &= all(check.met for check in report.checks)
    except (BenchError, OSError, HTTPException, subprocess.TimeoutExpired) as error:
        print(f"scripts/bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if all_met else 1
