"""The command line of `scripts/faults`."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from ringkv_bench.machine import scratch
from ringkv_bench.options import ROOT, TARGET, BenchError, output_of

from . import scenarios
from .lab import Lab
from .soak import soak

SCENARIOS = {
    "exposed": scenarios.exposed,
    "storm": scenarios.storm,
    "sloppy": scenarios.sloppy,
    "disk": scenarios.full_disk,
}
# It runs only when asked for.
LONG = {"soak": soak}
INSIDE = "RINGKV_FAULTS_INSIDE"
NO_NAMESPACES = 77


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="scripts/faults",
        description="Kills, freezes and cuts off real nodes under checked load, and fills a real "
        "disk. All of it happens in new network and mount namespaces. It needs iproute2 and "
        f"nftables. Exits with 1 on a failure, and {NO_NAMESPACES} if namespaces cannot be made.",
    )
    add = result.add_argument
    add("--only", choices=SCENARIOS | LONG, help="one scenario (default: all but soak)")
    add("--seconds", type=float, default=300, help="of a storm or soak (default: %(default)s)")
    add("--seed", type=int, default=0, help="decides the faults")
    add("--binaries", type=Path, metavar="DIR", help="use the binaries in DIR and build nothing")
    return result


def main() -> int:
    arguments = parser().parse_args()
    if INSIDE not in os.environ:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        unshare = ["unshare", "--net", "--mount", *as_root]
        if subprocess.run([*unshare, "true"]).returncode != 0:
            return NO_NAMESPACES
        build = ["cargo", "build", "--release", "--workspace", "--bins"]
        if arguments.binaries is None and subprocess.run(build, cwd=ROOT).returncode != 0:
            return 1
        inside = {INSIDE: str(os.geteuid()), "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | inside)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    binaries = (arguments.binaries or TARGET / "release").absolute()
    settings = scenarios.Settings(arguments.seconds, arguments.seed, os.environ[INSIDE] == "0")
    try:
        # Namespaces get their names here, where nothing outside sees them.
        output_of("mount", "-t", "tmpfs", "none", "/run")
        for name in [arguments.only] if arguments.only else SCENARIOS:
            with scratch() as directory, Lab(binaries, directory) as lab:
                print(f"{name}: {(SCENARIOS | LONG)[name](lab, settings)}", flush=True)
    except (BenchError, OSError, subprocess.TimeoutExpired) as error:
        print(f"scripts/faults: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
