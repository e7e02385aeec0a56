"""Counting the events that senders report having dropped."""

import time

import pytest

from evenhand_service.api import counters
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import loss_log
from evenhand_service.state.partition_status import completeness
from tests.service.api.harness import CONFIG, problem, running_worker


def dropped(worker, phase=None):
    runtime = worker.runtime
    runtime.journal.loss_log.publish()
    found = phase and runtime.current.snapshot.version.phase("two-tower", phase)
    return completeness(runtime.store, 1, found, now_ms()).dropped_events


def report_dropped(worker, count, total=None, sender="../a\n", at_ms=None, **fields):
    if total is not None:
        at_ms = at_ms or now_ms()
        fields["losses"] = {"sender": sender, "total": total, "since": at_ms, "until": at_ms}
    return worker.client.post("/v1/events", json={"events": [], "dropped": count} | fields)


def raise_phase(worker):
    time.sleep(0.002)
    config = CONFIG.replace("overrides:", "phase: 2\n        overrides:")
    worker.admin.put("/v1/config", content=config).raise_for_status()
    time.sleep(0.002)


@pytest.mark.parametrize("connection", ["keep-alive", "close"], ids=["fast-path", "app"])
def test_counts_add_up_and_a_named_senders_retry_counts_once(own_worker, connection):
    own_worker.client.headers["Connection"] = connection
    for report in [(3,), (4,), (0,), (10, 10), (10, 10), (15, 15), (5, 20), (10, 10), (100, 100, "b")]:
        assert report_dropped(own_worker, *report).status_code == 202
    assert dropped(own_worker, 1) == own_worker.runtime.counters.total(counters.EVENTS_DROPPED) == 127


def test_a_retry_to_another_worker_counts_once(own_worker):
    report_dropped(own_worker, 10, 10)
    other = loss_log.LossLog(own_worker.runtime.settings)
    other.count_dropped("other", 12, {"sender": "../a\n", "total": 12, "since": 1, "until": now_ms()}, 0)
    other.close()
    report_dropped(own_worker, 1, 13)
    assert dropped(own_worker, 1) == 13


@pytest.mark.parametrize("named", [False, True])
def test_each_phase_counts_only_its_own_losses(own_worker, named):
    report_dropped(own_worker, 1000, 1000 if named else None)
    raise_phase(own_worker)
    report_dropped(own_worker, 1, 1001 if named else None)
    assert [dropped(own_worker, phase) for phase in (1, 2, None)] == [1000, 1, 1001]


def test_a_loss_that_is_told_late_and_by_a_wrong_clock_goes_to_the_phase_that_ran_then(own_worker):
    time.sleep(0.5)
    lost_ms = now_ms() - 500
    raise_phase(own_worker)
    report_dropped(
        own_worker, 7, 7, at_ms=lost_ms + 360_000, sent_at=now_ms() + 360_000, clock_offset=[-360_000] * 2
    )
    report_dropped(own_worker, 2, 9)
    assert [dropped(own_worker, phase) for phase in (1, 2)] == [7, 2]


def test_a_batch_that_is_refused_counts_nothing(tmp_path):
    with running_worker(tmp_path, journal_quota_bytes=1) as worker:
        assert report_dropped(worker, 5, events=[{"type": "click"}]).status_code == 422
        assert report_dropped(worker, 5, events=[{"type": "click", "unit": "u"}]).status_code == 503
        assert report_dropped(worker, 2).status_code == 202
        assert dropped(worker) == 2


def test_a_flood_of_senders_is_counted_in_a_bounded_loss_log(own_worker, monkeypatch):
    monkeypatch.setattr(loss_log, "MAX_SENDERS", 5)
    for sender in range(40):
        report_dropped(own_worker, 2, 2, sender)
    assert dropped(own_worker) == 80 and len(loss_log.read_missing(own_worker.runtime.store)) == 6


@pytest.mark.parametrize(
    ("report", "field"),
    [
        *(((bad,), "dropped") for bad in (-1, 10**9 + 1, 10**400, 1.5, "3", True)),
        *(((5, bad), "losses.total") for bad in (4, 10**400)),
    ],
)
def test_an_absurd_count_is_refused(worker, report, field):
    assert problem(report_dropped(worker, *report), 422)["errors"][0]["field"] == field
