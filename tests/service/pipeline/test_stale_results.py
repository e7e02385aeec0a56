"""What reports, listings and the monitor make of results that are late, or whose consumer has gone."""

import json

import pytest

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.results import overview
from evenhand_service.results.monitor import Monitor
from evenhand_service.results.reports import MONITOR_STATE, Results
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import partition_status
from evenhand_service.state.loss_log import NOTE_KIND, Missing
from tests.service.pipeline.rollup import world
from tests.service.pipeline.traffic import Site

HOUR_MS = 3_600_000
UNITS = 4000
TRIAL = {
    "traffic": 1,
    "phase": 2,
    "arms": [{"name": "control"}, {"name": "treatment"}],
    "min_duration": "0s",
    "guardrails": {"ctr": 0.1, "latency_p95": 0.5, "returned": {"margin": 0.99, "halt_only": True}},
}
METRICS = {"returned": {"any": "click", "window": {"to": "30m"}, "better": "higher"}}


class Trial:
    """One partition, driven by hand, of a phase that began an hour ago."""

    def __init__(self, site):
        self.store, self.config_sync = site.store, site.config_sync
        self.monitor = Monitor(site.store, site.config_sync)
        self.started_ms = now_ms() - HOUR_MS
        config = {"metrics": METRICS, "layers": {"ranking": {"experiments": {"trial": TRIAL}}}}
        self.config_sync.commit(
            lambda current: edits.apply(
                current.model_copy(update={"time_ms": 0}),
                load_config(json.dumps(config)),
                author="test",
                now_ms=self.started_ms,
            )
        )
        self.version = self.config_sync.current
        self.partition = Partition(0, Rollup(site.directory / "rollup"), None, Tombstones())
        self.partition.rollup.configure(world.running(self.version))

    def send(self, arm, clicking, units=range(UNITS)):
        records = []
        for number in units:
            own = {"unit_type": "user", "unit": f"{arm}{number}", "time": self.started_ms}
            records += [own | {"type": "exposure", "arms": [f"trial:2:{arm}"]}]
            records += [own | {"type": "latency", "value": 20.0 + number % 97}]
            records += [own | {"type": "click"}] * (number % 100 < clicking)
        self.partition.rollup.fold(world.keyed(records))

    def publish(self, **fields):
        self.partition.measure(0, now_ms())
        self.partition.refresh(now_ms())
        state = self.partition.status(self.version.version).model_copy(update=fields)
        documents = self.partition.rollup.documents(whole=True)
        self.store.publish(
            0, 0, "w", documents | {partition_status.DOCUMENT: state.model_dump_json().encode()}, whole=True
        )

    def report(self, later_ms=0):
        results = Results(self.store, self.config_sync.partitions)
        return results.report(self.config_sync.current, "trial", now_ms=now_ms() + later_ms)

    def shown(self):
        """The decisions in the listing and in the gauges, and the gauge of halts."""
        version, read = self.config_sync.current, partition_status.completeness(self.store, 1, None, now_ms())
        (listing,) = overview.list_experiments(self.store, version, read)
        raised = [gauge for gauge in overview.result_gauges(self.store, version, read) if gauge.value == 1]
        (gauged,) = (gauge.labels["decision"] for gauge in raised if "decision" in gauge.labels)
        return listing.results.decision, gauged, any("halted" in gauge.name for gauge in raised)


@pytest.fixture
def trial(tmp_path):
    with Site(tmp_path, partitions=1) as site:
        trial = Trial(site)
        trial.send("control", clicking=30)
        yield trial


@pytest.mark.parametrize(("records", "status"), [(5, "halted"), (5000, "running")])
def test_a_silent_node_suspends_halts_only_if_it_holds_much_of_the_data(trial, records, status):
    trial.send("treatment", clicking=3)
    trial.publish()
    held = Missing(kind="backlog", records=records, since_ms=now_ms() - 600_000, until_ms=now_ms() - 590_000)
    trial.store.put_note(NOTE_KIND, "backlog-gone", held.model_dump_json().encode())
    trial.monitor.step()
    assert trial.config_sync.current.phase("trial").status == status


def test_a_consumer_that_stays_a_little_behind_still_halts(trial):
    trial.send("treatment", clicking=3)
    trial.publish(as_of_ms=now_ms() - 600_000, lag=100)
    trial.monitor.step()
    assert trial.config_sync.current.phase("trial").status == "halted"


def test_quantiles_far_older_than_the_counts_withhold_ship(trial):
    trial.send("treatment", clicking=50)
    trial.publish(refreshed_ms=now_ms() - 60_000)
    assert trial.report().verdict.decision == "ship"
    trial.publish(refreshed_ms=now_ms() - HOUR_MS // 2)
    assert trial.report().verdict.decision == "keep_running"


def test_summaries_that_never_take_up_a_stop_give_no_verdict(trial):
    trial.send("treatment", clicking=50)
    trial.config_sync.commit(
        lambda now: edits.apply(now, load_config("layers: {}"), author="a", now_ms=now_ms())
    )
    trial.publish(as_of_ms=now_ms() + 60_000, refreshed_ms=now_ms() + 60_000)
    assert trial.report(later_ms=60_000).verdict.decision == "keep_running"


def test_the_listing_and_gauges_stop_saying_ship_once_the_consumer_has_gone(trial):
    trial.send("treatment", clicking=50)
    trial.publish()
    trial.monitor.step()
    assert trial.shown() == ("ship", "ship", False)
    trial.publish(as_of_ms=now_ms() - 60_000)
    assert trial.shown() == ("keep_running", "keep_running", False)
    trial.config_sync.commit(lambda now: edits.halt(now, "trial", author="a", reason="", now_ms=now_ms()))
    assert trial.shown() == ("hold", "hold", True)


def test_a_window_closes_only_when_the_log_has_been_read_past_its_end(trial):
    def closed():
        trial.partition.refresh(now_ms())
        summary = world.summary_of(
            [trial.partition.rollup.documents(whole=True)], trial.version, trial.version.phase("trial")
        )
        moments = summary.exposed.arms["control"].moments.get(trial.version.config.metrics["returned"].key)
        return moments.units if moments else 0

    trial.partition.measure(0, trial.started_ms + 60_000)
    trial.partition.measure(1_000_000, now_ms())
    assert closed() == 0
    trial.partition.measure(0, now_ms())
    assert closed() == UNITS


def test_an_alarm_stands_after_the_store_is_rewound_to_before_it(trial):
    trial.send("treatment", clicking=30)
    trial.publish()
    trial.monitor.step()
    earlier = trial.store.note(MONITOR_STATE, "trial:2")
    for arm in ("control", "treatment"):
        trial.send(arm, clicking=30, units=range(UNITS, 2 * UNITS))
        trial.publish()
        if arm == "treatment":
            trial.store.put_note(MONITOR_STATE, "trial:2", earlier)
        trial.monitor.step()
    assert trial.report().health["srm"].status == "fail"
