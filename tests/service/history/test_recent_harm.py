"""Harm that begins late in a bandit's phase is found from the last hours alone."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.halting import HALT_ALPHA
from evenhand_service.history.answering import recent_harm
from evenhand_service.history.bandit_summaries import summarize_bandit
from tests.assignment.configs import apply
from tests.service.history.archives import archived

HOUR_MS, START_MS = 3_600_000, 1_728_000_000_000
NOW_MS = START_MS + 720 * HOUR_MS + HOUR_MS // 2
BANDIT = {"kind": "bandit", "traffic": 1, "arms": [{"name": each} for each in "abc"]}
CONFIG = {
    "metrics": {"errors": {"ratio": ["error", "exposure"], "better": "lower"}},
    "layers": {"ranking": {"experiments": {"rankers": BANDIT | {"guardrails": {"errors": 0.5}}}}},
}
VERSION = apply(None, CONFIG, START_MS)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """One request in five fails, but in the last hour, three in four of those of arm c."""
    rng, records = random.Random(0), []
    for number in range(12_000):
        arm, recent = rng.choice("abc"), number < 1_500
        time = NOW_MS - rng.randrange(HOUR_MS) - 700 * HOUR_MS * (not recent)
        own, label = {"unit": f"u{number}", "unit_type": "user", "time": time}, f"rankers:1:{arm}"
        records.append(
            own | {"type": "exposure", "id": "r", "arms": [label], "propensities": [f"{label}=0.3333"]}
        )
        if rng.random() < (0.75 if recent and arm == "c" else 0.2):
            records.append(own | {"type": "error", "request": "r"})
    return archived(tmp_path_factory.mktemp("recent"), records)


def removed_arms(engine, snapshot, completeness, monkeypatch):
    monkeypatch.setattr(recent_harm, "EVERY_S", 0)
    sync = SimpleNamespace(current=VERSION)
    sync.commit = lambda edit: setattr(sync, "current", edit(sync.current))
    view = SimpleNamespace(snapshot=snapshot, as_of_ms=lambda _: NOW_MS, completeness=lambda _: completeness)
    runner = SimpleNamespace(running=lambda own: nullcontext((engine, own)), rest=lambda: None)
    recent_harm.RecentHarm(sync, SimpleNamespace(recent=lambda: view), runner).step()
    return sync.current.phase("rankers").removed_arms


def test_an_arm_that_breaks_after_a_month_is_removed_before_the_whole_phase_shows_it(
    engine, snapshot, monkeypatch
):
    phase, whole = VERSION.phase("rankers"), Completeness(NOW_MS, NOW_MS)
    spec = PhaseSpec.of(phase, VERSION)
    summary = summarize_bandit(engine, snapshot, spec, NOW_MS)
    assert build_report(phase, spec.metrics, summary, whole, now_ms=NOW_MS).halts == []

    [(arm, removal)] = removed_arms(engine, snapshot, whole, monkeypatch).items()
    assert (arm, removal.author) == ("c", "guardrail") and "in the requests since" in removal.reason
    statistics = removal.evidence[0]["statistics"]
    assert statistics["treatment"] == pytest.approx(0.75, abs=0.05)
    assert statistics["alpha"] == pytest.approx(HALT_ALPHA / 2 * 0.1 / (719 * 720))


def test_partial_data_removes_no_arm(engine, snapshot, monkeypatch):
    partial = Completeness(NOW_MS, NOW_MS, missing_partitions=(1,))
    assert removed_arms(engine, snapshot, partial, monkeypatch) == {}
