"""A bandit's queries equal a plain computation, however its records are shuffled, repeated and delayed."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pytest

from evenhand.versions import edits
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.decisions import EVEN, REWARD
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER, Summary
from evenhand_analysis.report.build import build_report
from evenhand_service.history.bandit_counts import RewardCounts
from evenhand_service.history.bandit_summaries import summarize_bandit
from evenhand_service.history.export import Request, tables
from evenhand_service.state.history_answers import Answer, Part, decode, encode
from tests.assignment.configs import apply
from tests.service.history.archives import Archived, archived, assert_close

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
START_MS = 20_000 * DAY_MS + 5 * HOUR_MS
REMOVED_MS, NOW_MS = START_MS + 2 * DAY_MS, START_MS + 3 * DAY_MS
ARMS = ["z", "a", "m"]
METRICS = {
    "errors": {"ratio": ["error", "exposure"], "where": {"surface": "home"}, "better": "lower"},
    "spent": {"mean": "click", "better": "higher"},
}
BANDIT = {
    "kind": "bandit",
    "traffic": 1,
    "arms": [{"name": name} for name in ARMS],
    "context": ["country"],
    "warmup": "6h",
    "guardrails": {"errors": 0.5, "spent": 0.1, "latency_p95": 0.1},
}
CONFIG = {
    "dimensions": ["app", "country"],
    "exclude_units": ["bot"],
    "metrics": METRICS,
    "layers": {"ranking": {"experiments": {"rankers": BANDIT}}},
}
VERSION = edits.remove_arm(
    apply(None, CONFIG, START_MS), "rankers", "m", author="", reason="", now_ms=REMOVED_MS
)
[PHASE] = VERSION.phases
SPEC = PhaseSpec.of(PHASE, VERSION)


def world(seed, count=600):
    """The true decisions, each with its credited events, and the shuffled records that tell of them."""
    rng, decisions, records, faults = random.Random(seed), [], [], Counter()
    for number in range(count):
        unit, time = rng.choice([*(f"u{n}" for n in range(40)), "bot"]), rng.randrange(START_MS, NOW_MS)
        arm = rng.choice(ARMS if time < REMOVED_MS else ARMS[:2])
        # Units share request ids.
        request = f"r{sum(each['unit'] == unit for each in decisions) + number * (unit == 'bot')}"
        chance, country = rng.choice([0.0125, 0.3, 0.6875]), rng.choice(["DE", "a=b, it's", None])
        own = {"unit": unit, "unit_type": "user"}
        surface = {"properties": f'{{"surface":"{rng.choice(["home", "search"])}"}}'}
        exposure = own | surface | {"type": "exposure", "time": time, "id": request}
        exposure |= {"dimensions": ["app=x", *[f"country={country}"] * bool(country)]}

        def drawn(name, chance):
            label = f"rankers:1:{name}"
            return {"arms": ["other:1:a", label], "propensities": ["other:1:a=0.9", f"{label}={chance}"]}

        records.append(exposure | drawn(arm, chance))
        if rng.random() < 0.2:
            records.append(exposure | drawn(rng.choice(ARMS), 0.5) | {"time": time + 1})
        credited = []
        for kind in ("click", "click", "error", "latency"):
            if rng.random() < 0.4:
                delay = rng.choice([-HOUR_MS - 1, -HOUR_MS, 0, 9, DAY_MS, 7 * DAY_MS, 7 * DAY_MS + 1])
                event = own | surface | {"type": kind, "time": time + delay, "request": request}
                event |= {"id": f"e{len(records)}", "value": float(rng.randrange(1, 300))}
                records += [event] * rng.choice([1, 2])
                credited += [event] * (-HOUR_MS <= delay <= 7 * DAY_MS)
        if unit != "bot":
            found = {"arm": arm, "chance": chance, "country": country, "events": credited}
            decisions.append(exposure | found)
            if rng.random() < 0.1:
                records.append(own | {"type": "click", "time": time, "request": rng.choice([None, "nobody"])})
                faults["unmatched"] += 1
            if rng.random() < 0.05:
                records.append(exposure | {"id": f"old{number}", "arms": [f"rankers:1:{arm}"]})
                faults["unweighted"] += 1
    rng.shuffle(records)
    return decisions, records, faults


def values(decision, kind):
    return [each["value"] for each in decision["events"] if each["type"] == kind]


def rewarded(decision):
    return int(bool(values(decision, "click")))


def weighted(decisions, y, d=lambda _: 1):
    return sum(y(each) / each["chance"] for each in decisions) / sum(
        d(each) / each["chance"] for each in decisions
    )


def by_context(counts):
    totals = defaultdict(lambda: np.zeros(2, int))
    for each in counts:
        totals[each.context, each.arm] += each.decisions, each.rewarded
    return {key: tuple(each) for key, each in totals.items()}


def due_counts(decisions):
    totals = defaultdict(lambda: np.zeros(2, int))
    for each in decisions:
        totals[(f"country={each['country']}",) * bool(each["country"]), each["arm"]] += 1, rewarded(each)
    return {key: tuple(each) for key, each in totals.items()}


def report_of(summary):
    return build_report(PHASE, SPEC.metrics, summary, Completeness(NOW_MS, NOW_MS), now_ms=NOW_MS)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    decisions, records, faults = world(2)
    return decisions, archived(tmp_path_factory.mktemp("bandit"), records), faults


def test_the_live_tier_keeps_no_measure_of_a_bandit():
    assert SPEC.live == {} and SPEC._replace(bandit=None).live


def test_the_report_equals_a_plain_computation(engine, logged, monkeypatch):
    monkeypatch.setattr("evenhand_service.history.duckdb_engine.BATCH_ROWS", 37)
    decisions, snapshot, faults = logged
    summary = summarize_bandit(engine, snapshot, SPEC, NOW_MS)
    report, sums = report_of(summary), summary.bandit
    assert (sums.unweighted, sums.unmatched_rewards) == (faults["unweighted"], faults["unmatched"])
    assert (report.units, report.bandit.decisions) == (40, len(decisions))
    for name, arm in report.bandit.arms.items():
        own = [each for each in decisions if each["arm"] == name]
        assert (arm.decisions, arm.rewarded) == (len(own), sum(map(rewarded, own)))
        assert arm.rate == pytest.approx(weighted(own, rewarded))
        assert report.arms[name].units == len({each["unit"] for each in own})
        assert report.arms[name].latency.count == sum(len(values(each, "latency")) for each in own)
        for country in ("DE", "a=b, it's", None):
            context = report.bandit.contexts[f"country={country}" if country else NO_VALUE]
            there = [each for each in own if each["country"] == country]
            assert context.arms[name].rate == pytest.approx(weighted(there, rewarded))

        warm = [each for each in own if each["time"] >= START_MS + 6 * HOUR_MS]
        home = [each for each in warm if "home" in each["properties"]]
        found = {metric: result.values[name] for metric, result in report.metrics.items()}
        assert found["errors"] == pytest.approx(weighted(home, lambda each: len(values(each, "error"))))
        spent = weighted(
            warm, lambda each: sum(values(each, "click")), lambda each: len(values(each, "click"))
        )
        assert found["spent"] == pytest.approx(spent)
        timings, weights = zip(
            *((ms, 1 / each["chance"]) for each in warm for ms in values(each, "latency")), strict=True
        )
        p95 = np.quantile(timings, 0.95, weights=weights, method="inverted_cdf")
        assert found["latency_p95"] == pytest.approx(p95, rel=0.02)

    even = [each | {"chance": each["chance"] * (3 if each["time"] < REMOVED_MS else 2)} for each in decisions]
    y, d = sums.measures[REWARD].totals[EVEN]
    assert y / d == pytest.approx(weighted(even, rewarded))
    assert sum(each.decisions for each in report.bandit.weights) == len(decisions)
    assert report.bandit.weights[-1].weights["m"] == 0

    # The standard error of a difference, from each unit's residuals in both arms.
    residuals = Counter()
    for name, sign in (("a", 1), ("z", -1)):
        own = [each for each in decisions if each["arm"] == name]
        rate, total = weighted(own, rewarded), sum(1 / each["chance"] for each in own)
        for each in own:
            residuals[each["unit"]] += sign * (rewarded(each) - rate) / each["chance"] / total
    se = math.hypot(*residuals.values())
    assert se * (1 - 1e-9) <= report.metrics[report.primary].comparisons["a"].se <= 1.3 * se

    part = Part(summary=summary, measures=frozenset(), positions=(), as_of_ms=0)
    stored = decode(encode({"": Answer(fingerprint="", imports=0, erasures=0, parts=(part,))}))
    assert report_of(stored[""].parts[0].summary) == report


def test_the_counts_equal_a_plain_computation(engine, logged):
    decisions, snapshot, _ = logged
    counts = RewardCounts().update(engine, snapshot, SPEC, NOW_MS)
    assert by_context(counts) == due_counts(decisions)
    starts = sorted({each.period_ms for each in counts})
    assert 15 < len(starts) < 60 and starts[-1] - starts[-2] < starts[1] - starts[0] <= DAY_MS


def test_the_export_has_each_decision_once(engine, logged):
    decisions, snapshot, _ = logged
    rows = pa.concat_tables(
        tables(engine, snapshot, VERSION, Request("decisions", PHASE), NOW_MS)
    ).to_pylist()
    columns = ("unit", "request", "arm", "propensity", "dimension:country", "reward", "reward_value")
    assert Counter(tuple(row[name] for name in columns) for row in rows) == Counter(
        (
            *(each[name] for name in ("unit", "id", "arm", "chance", "country")),
            rewarded(each),
            sum(values(each, "click")),
        )
        for each in decisions
    )
    assert {row["property:surface"] for row in rows} == {"home", "search"}


def test_past_days_take_turns_to_take_in_late_rewards(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand_service.history.bandit_counts._RECOUNT_SHARE", 0)
    decisions, records, _ = world(4)
    growing, counts = Archived(tmp_path), RewardCounts()
    snapshot = growing.add([each for each in records if each["type"] == "exposure"], compact=True)
    assert not any(each.rewarded for each in counts.update(engine, snapshot, SPEC, NOW_MS))
    snapshot = growing.add([each for each in records if each["type"] != "exposure"])
    updates = [by_context(counts.update(engine, snapshot, SPEC, NOW_MS)) for _ in range(3)]
    assert [each == due_counts(decisions) for each in updates] == [False, False, True]


def test_small_contexts_are_counted_together(engine, logged, monkeypatch):
    monkeypatch.setattr("evenhand_service.history.bandit_counts.MAX_CONTEXTS", 1)
    decisions, snapshot, _ = logged
    counts = RewardCounts().update(engine, snapshot, SPEC, NOW_MS)
    assert len({each.context for each in counts} - {(OTHER,)}) == 1
    assert sum(each.decisions for each in counts) == len(decisions)


def test_a_bandit_with_no_decisions_has_a_report(engine, tmp_path):
    snapshot = Archived(tmp_path).add([{"type": "click", "unit_type": "user", "unit": "u", "time": NOW_MS}])
    assert RewardCounts().update(engine, snapshot, SPEC, NOW_MS) == []
    for summary in (summarize_bandit(engine, snapshot, SPEC, NOW_MS), Summary()):
        report = report_of(summary)
        assert (report.verdict.decision, report.halts, report.bandit.gain) == ("keep_running", [], None)


def check_engines_agree(engines, directory):
    snapshot = archived(directory, world(5, 200)[1])

    def answers(engine):
        rows = pa.concat_tables(tables(engine, snapshot, VERSION, Request("decisions", PHASE), NOW_MS))
        return (
            RewardCounts().update(engine, snapshot, SPEC, START_MS + HOUR_MS),
            summarize_bandit(engine, snapshot, SPEC, NOW_MS),
            rows.sort_by("time").to_pylist(),
        )

    found, due = map(answers, engines)
    assert found[0] and found[2]
    assert_close(found, due)
