import subprocess
import sys
from types import SimpleNamespace

import pytest

from evenhand_service.state.loss_log import Missing
from evenhand_service.state.partition_status import SILENT_MS, Status, assess


def status(**fields):
    return Status(**{"position": 1, "version": 1, "as_of_ms": 900, "lag": 0} | fields)


def test_coverage_is_as_old_as_its_stalest_partition_or_node():
    found = [status(lag=2), status(as_of_ms=800, lag=3)]
    assert assess(found, [], None, 1000).as_of_ms == 800
    held = assess(found, [Missing(kind="backlog", records=10, since_ms=700, until_ms=990)], None, 1000)
    assert (held.as_of_ms, held.lag_events) == (700, 15)


def test_the_backlog_of_a_node_that_never_returns_becomes_a_loss():
    held = Missing(kind="backlog", records=10, since_ms=700, until_ms=990)
    found = assess([status()], [held], None, 991 + SILENT_MS)
    assert (found.as_of_ms, found.lag_events, found.lost_events) == (900, 0, 10)


def test_a_partition_that_has_not_published_is_missing():
    found = assess([status(), None], [], None, 1000)
    assert (found.as_of_ms, found.missing_partitions) == (None, (1,))


@pytest.mark.parametrize(
    ("started_ms", "ended_ms", "blamed"),
    [(0, None, True), (150, 160, True), (0, 99, False), (201, None, False)],
)
def test_a_loss_counts_only_against_phases_that_it_could_touch(started_ms, ended_ms, blamed):
    gap = Missing(kind="lost", records=7, since_ms=100, until_ms=200)
    unlogged = Missing(kind="unlogged", records=3, since_ms=100, until_ms=200)
    phase = SimpleNamespace(started_ms=started_ms, ended_ms=ended_ms)
    found = assess([status(gaps=(gap,))], [unlogged], phase, 1000)
    assert (found.lost_events, found.unlogged_exposures) == ((7, 3) if blamed else (0, 0))


def test_what_a_worker_imports_of_the_pipeline_leaves_arrow_out():
    imports = "import sys, evenhand_service.state.partition_status, evenhand_service.pipeline.kafka.shipper"
    subprocess.run([sys.executable, "-c", f"{imports}; assert 'pyarrow' not in sys.modules"], check=True)
