"""Runs the benchmark's modules, and prints their rows as one table."""

import argparse
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from loadtest.bench.heavy.traffic import RATE
from loadtest.bench.rig import Bench, Row, on_cores

MODULES = (
    "throughput",
    "peer",
    "callers",
    "consumer",
    "latency",
    "large_config",
    "freshness",
    "halts",
    "startup",
    "client",
    "dashboard",
    "interleaving",
    "bandit",
    "regret",
    "analyze",
    "ope",
    "paired",
    "click_labels",
    "score",
)
SCALE_MODULES = (
    "sizing",
    "new_metric",
    "tried_metrics",
    "breakdowns",
    "compaction",
    "busy",
    "restart",
    "erasure",
    "copies",
    "age",
    "hot_id",
    "imports",
)
"""These use every core. The first nine share one archive."""
EVENTS, LARGE_EVENTS = 10_000_000, 100_000_000


def main() -> None:
    options = _options()
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("The benchmark needs Linux and two cores: one for the server, and one for the load.")
    names = options.only or (SCALE_MODULES if options.large else (*MODULES, *SCALE_MODULES))
    if set(names) & set(MODULES) and not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk. On Debian: apt-get install wrk")

    # Its servers lead their own process groups, so they stop only if it unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[Row] = []
    failed = []
    with tempfile.TemporaryDirectory(prefix="evenhand-bench-") as scratch:
        bench = Bench(
            Path(scratch),
            cores[0],
            options.rounds,
            options.seconds,
            frozenset(cores),
            options.flagr,
            LARGE_EVENTS if options.large else options.events,
            options.keep and options.keep.absolute(),
            options.one_report,
        )
        heading = f"{processor()}, Python {platform.python_version()}; "
        heading += f"{bench.rounds} rounds of {bench.seconds} s"
        if set(names) - set(MODULES):
            heading += f". Age and scale: {bench.events:,} events, and {RATE:,} more a second over HTTP"
            heading += "" if options.large else f". The targets are for {LARGE_EVENTS:,}: use --large"
        bench.say(heading)
        for name in names:
            began = time.monotonic()
            try:
                with on_cores({cores[-1]} if name in MODULES else bench.all_cores):
                    for row in import_module(f"loadtest.bench.{name}").measure(bench):
                        rows.append(row)
                        bench.say("* " + " | ".join(filter(None, _cells(row))))
            except Exception:
                # A long run's other modules are still worth having.
                failed.append(name)
                bench.say(traceback.format_exc())
            bench.say(f"{name} took {time.monotonic() - began:.0f} s")
    print(f"\n{heading}\n\n{table(rows)}")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}. Do not trust their rows.")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench", description=__doc__)
    every = (*MODULES, *SCALE_MODULES, "prepare")
    parser.add_argument("--only", choices=every, action="append", help="run this module; it may be repeated")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds; the median is reported")
    parser.add_argument("--seconds", type=int, default=5, help="the length of a round")
    parser.add_argument("--flagr", type=Path, metavar="BINARY", help="compare with this Flagr 1.2.3")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--events", type=int, default=EVENTS, help="the size of the modules of age and scale")
    size.add_argument("--large", action="store_true", help="run those modules with 100 million events")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep generated data here, and reuse it")
    parser.add_argument(
        "--one-report",
        action="store_true",
        help="save hours at --large: one experiment lists every metric, and only that one need settle",
    )
    options = parser.parse_args()
    if min(options.rounds, options.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if options.events < 200_000:
        parser.error("--events must be at least 200000")
    return options


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )


def table(rows: list[Row]) -> str:
    """Markdown that also reads well in a terminal."""
    cells = [("Measure", "Result", "Target", ""), *map(_cells, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [" | ".join(map(str.ljust, line, widths)) for line in cells]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def _cells(row: Row) -> tuple[str, str, str, str]:
    return row.measure, row.result, row.target, {None: "", True: "met", False: "MISSED"}[row.met]


if __name__ == "__main__":
    main()
