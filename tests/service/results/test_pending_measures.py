"""A deciding metric that only some partitions have computed, and notes that earlier releases stored."""

import json

import orjson
import pytest

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_service.results.live_summaries import add_up, read_published
from evenhand_service.results.monitor import Monitor
from evenhand_service.results.overview import DIGESTS
from evenhand_service.results.queries import Query
from evenhand_service.results.reports import MONITOR_STATE
from evenhand_service.runtime.clock import now_ms
from tests.service.pipeline.test_stale_results import METRICS, TRIAL, Trial
from tests.service.pipeline.traffic import Site

ORDERS = {"orders": {"count": "purchase", "better": "higher"}}


@pytest.fixture
def trial(tmp_path):
    with Site(tmp_path, partitions=1) as site:
        trial = Trial(site)
        trial.send("control", clicking=30)
        yield trial


def edit(trial, **changes):
    """The partition takes up the version, but its documents stay without the new measures."""
    config = {"metrics": METRICS | ORDERS, "layers": {"ranking": {"experiments": {"trial": TRIAL | changes}}}}
    trial.version = trial.config_sync.commit(
        lambda now: edits.apply(now, load_config(json.dumps(config)), author="test", now_ms=now_ms())
    )
    trial.publish()


def guardrail(report, name):
    return report.metrics[name].comparisons["treatment"].guardrail.status


@pytest.mark.parametrize("added", [0.1, {"margin": 0.1, "halt_only": True}])
def test_a_pending_guardrail_delays_a_ship_even_past_the_maximum_duration(trial, added):
    trial.send("treatment", clicking=50)
    trial.publish()
    assert trial.report().verdict.decision == "ship"
    edit(trial, guardrails=TRIAL["guardrails"] | {"orders": added}, max_duration="10m")
    report = trial.report()
    assert (report.complete, report.verdict.decision, report.pending) == (True, "keep_running", ["orders"])
    assert (guardrail(report, "orders"), guardrail(report, "ctr")) == ("pending", "pass")
    assert report.metrics["orders"].values == {"control": None, "treatment": None}


def test_the_other_guardrails_halt_while_one_is_pending(trial):
    trial.send("treatment", clicking=3)
    edit(trial, guardrails=TRIAL["guardrails"] | {"orders": 0.1})
    assert trial.report().pending == ["orders"]
    trial.monitor.step()
    assert trial.config_sync.current.phase("trial").status == "halted"


def test_harm_that_a_new_warm_up_may_excuse_does_not_halt_and_the_primary_still_shows(trial):
    trial.send("treatment", clicking=3)
    edit(trial, warmup="5m")
    trial.monitor.step()
    report = trial.report()
    assert (report.status, report.halts, guardrail(report, "ctr")) == ("running", [], "pending")
    assert report.metrics["ctr"].values == pytest.approx({"control": 0.3, "treatment": 0.03})


def test_a_measure_is_lacking_until_every_partition_has_it(trial):
    trial.publish()
    phase = trial.version.phase("trial")
    keys, (whole,) = Query(trial.version, phase).deciding, read_published(trial.store, 1, phase)
    key, name = trial.version.config.metrics["returned"].key, f"{phase.key}/counts"
    document = orjson.loads(whole[name])
    document["metrics"].remove(key)
    live = add_up([whole, whole | {name: orjson.dumps(document)}], phase, keys)
    assert live.lacking == {key} and all(live.statuses)
    assert live.summary.exposed.arms["control"].units == 8000


def test_unit_ids_are_removed_from_what_earlier_releases_stored(trial):
    trial.publish()
    trial.monitor.step()
    names = """, among them 'bot.1', "o'neil, and co" and 'a\\'b"c'"""
    sentence = "Set aside: 3 units in ctr{}. Denominator: it's off."
    state = MonitorState.model_validate_json(trial.store.note(MONITOR_STATE, "trial:2")).model_dump(
        mode="json"
    )
    state["decisions"][0]["reason"] = state["alarms"]["srm"]["detail"] = sentence.format(names)
    digest = json.loads(trial.store.note(DIGESTS, "trial:2")) | {"reason": sentence.format(names)}
    trial.store.put_note(MONITOR_STATE, "trial:1", json.dumps(state).encode())
    trial.store.put_note(DIGESTS, "trial:1", json.dumps(digest).encode())
    Monitor(trial.store, trial.config_sync).step()
    state, digest = (json.loads(trial.store.note(kind, "trial:1")) for kind in (MONITOR_STATE, DIGESTS))
    kept = {state["decisions"][0]["reason"], state["alarms"]["srm"]["detail"], digest["reason"]}
    assert kept == {sentence.format("")}
