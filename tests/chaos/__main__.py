"""Breaks real processes under load, checks every count, and prints one table."""

import argparse
import dataclasses
import logging
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from loadtest.bench.__main__ import processor, table
from loadtest.bench.rig import Row
from tests.chaos import lossless, lossy, maintenance, timing, upgrade
from tests.chaos.audit import misses
from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer

log = logging.getLogger("tests.chaos")


def with_servers(stage):
    def run(directory, seed):
        with KafkaCluster(directory / "kafka") as kafka, RedisServer(directory / "redis") as redis:
            return stage(directory, seed, kafka, redis)

    return run


STAGES = {
    "cluster": lossless.cluster,
    "embedded": lossless.embedded,
    "maintenance": maintenance.embedded,
    "maintenance-cluster": with_servers(maintenance.cluster),
    "upgrade": upgrade.embedded,
    "upgrade-cluster": with_servers(upgrade.cluster),
    "losses": with_servers(lossy.losses),
    "reach": with_servers(timing.reach),
    "latency": with_servers(timing.latency),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--only", choices=STAGES, action="append", help="run this stage alone")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and the traffic")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("The fault suite needs Linux.")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    # The servers lead their own process groups, so only unwinding ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    scratch, started = Path(tempfile.mkdtemp(prefix="evenhand-chaos-")), time.monotonic()
    rows = [row for name in options.only or STAGES for row in run_stage(name, scratch, options.seed)]
    print(f"\n{processor()}; seed {options.seed}; {time.monotonic() - started:.0f} s\n\n{table(rows)}")
    if misses(rows):
        sys.exit(f"\nMissed. Logs, journals and archives are kept in {scratch}")
    shutil.rmtree(scratch)


def run_stage(name, scratch, seed):
    log.info("Stage: %s", name)
    try:
        rows = STAGES[name](scratch / name, seed)
    except pytest.skip.Exception as missing:
        sys.exit(str(missing))
    except Exception as error:
        log.exception("The stage broke off")
        rows = [Row("Ran to its end", type(error).__name__, "yes", False)]
    return [dataclasses.replace(row, measure=f"{name}: {row.measure}") for row in rows]


if __name__ == "__main__":
    main()
