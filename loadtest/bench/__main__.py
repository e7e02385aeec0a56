"""Runs the benchmark's modules, and prints their rows as one table."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from loadtest.bench.rig import Bench, Row, WrongAnswer, on_core

MODULES = (
    "throughput",
    "peer",
    "consumer",
    "latency",
    "large_config",
    "freshness",
    "halts",
    "history",
    "startup",
    "client",
    "dashboard",
    "interleaving",
    "analyze",
    "ope",
    "paired",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench", description=__doc__)
    parser.add_argument("--only", choices=MODULES, action="append", help="run this module alone")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds; the median is reported")
    parser.add_argument("--seconds", type=int, default=5, help="the length of a round")
    parser.add_argument("--flagr", type=Path, metavar="BINARY", help="compare with this Flagr 1.2.3")
    parser.add_argument("--large", action="store_true", help="add 100 million events: 8 GB and 20 GB of disk")
    options = parser.parse_args()
    if min(options.rounds, options.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("The benchmark needs Linux and two cores: one for the server, and one for the load.")
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk. On Debian: apt-get install wrk")

    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="evenhand-bench-") as scratch, on_core(cores[-1]):
        bench = Bench(
            Path(scratch),
            cores[0],
            options.rounds,
            options.seconds,
            frozenset(cores),
            options.flagr,
            options.large,
        )
        for name in options.only or MODULES:
            try:
                rows += import_module(f"loadtest.bench.{name}").measure(bench)
            except WrongAnswer as error:
                sys.exit(f"{name}: {error}")
    print(
        f"\n{processor()}, Python {platform.python_version()}; {bench.rounds} rounds of {bench.seconds} s\n"
    )
    print(table(rows))


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )


def table(rows: list[Row]) -> str:
    """Markdown that also reads well in a terminal."""
    verdicts = {None: "", True: "met", False: "MISSED"}
    cells = [("Measure", "Result", "Target", "")]
    cells += [(row.measure, row.result, row.target, verdicts[row.met]) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [" | ".join(map(str.ljust, line, widths)) for line in cells]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


if __name__ == "__main__":
    main()
