"""Every kind of metric equals the oracle, whatever the order, the repeats and the lateness of its events."""

import json
import random

import numpy as np
import pytest

from evenhand.config.metrics import Metric
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.unit_variables import unranked_events
from evenhand_analysis.stats.estimates import NO_UNITS
from evenhand_service.history import catalogues
from evenhand_service.history.summaries import summarize
from tests.service.history.archives import archived
from tests.service.pipeline.rollup import world
from tests.support import metric_oracle
from tests.support.oracle import Oracle

SEARCH = {"surface": "search"}
KINDS = [
    {"ratio": ["click", "exposure"], "where": SEARCH},
    {"ratio": [{"sum": "latency", "where": {"position": {"lt": 3}}}, {"count": ["click", "exposure"]}]},
    {"ratio": [{"count": "click", "where": {"position": [1, 2]}}, {"sum": "latency"}], "where": SEARCH},
    {"mean": "purchase", "where": {"surface": {"not_in": ["home"]}}},
    {"sum": ["purchase", "reranked"], "grace": "5m"},
    {"count": "exposure", "where": {"country": "DE"}, "grace": "5m"},
    {"any": ["purchase", "click"], "window": {"from": "1m", "to": "9m"}, "grace": "4m"},
    {"distinct": "item", "of": "click"},
    {"distinct": "surface", "of": ["click", "exposure"], "window": {"to": "6m"}},
    {"rank": "mrr", "of": "click"},
    {"rank": "mrr@2", "of": "click", "where": SEARCH},
    {"rank": "ndcg@3", "of": ["click", "reranked"], "grace": "3m"},
    {"rank": "ndcg", "of": "click"},
    {"rank": "precision@2", "of": "click"},
    {"funnel": ["click", "reranked", "purchase"], "within": "4m"},
    {"funnel": ["exposure", {"count": "click", "where": SEARCH}, "purchase"], "grace": "6m"},
    {"funnel": ["click", "click", "click"], "within": "5m"},
]


def records_with_properties(rng, count, units):
    """Copies of an id have the same properties, as a retry's do."""
    records = world.records(rng, count, units)
    for record in records:
        own = random.Random(record["id"]) if record["id"] else rng
        given = {"surface": own.choice(["search", "search", "home", None])}
        given["position"] = own.choice([1, 1, 2, 3, 4, 7, 0, 1.5, "top", None])
        record["properties"] = json.dumps({k: v for k, v in given.items() if v is not None}, separators=",:")
    records += [each for each in rng.sample(records, 40) if each["id"]]
    rng.shuffle(records)
    return records


def with_kinds(spec):
    metrics = {str(number): Metric(**each) for number, each in enumerate(KINDS)}
    measures = {key: each for metric in metrics.values() for key, each in Measure.all_for(metric).items()}
    return spec._replace(metrics=metrics, grace_ms=6 * world.MINUTE_MS), measures


@pytest.mark.parametrize("seed", range(2))
def test_every_kind_equals_the_oracle(tmp_path, engine, seed):
    records = records_with_properties(random.Random(seed), 1200, units=[25, 60][seed])
    snapshot, version = archived(tmp_path, records, compacted=1 + seed), world.versions()[-1]
    oracle, nonzero = Oracle(records, version.config.exclude_units), set()
    for phase in (version.phase(*each) for each in [("plain",), ("brief", 1), ("triggered", 1)]):
        spec, measures = with_kinds(PhaseSpec.of(phase, version))
        summary = summarize(engine, snapshot, spec, measures, world.NOW_MS, whole=bool(seed))
        name = "triggered" if spec.trigger else "exposed"
        for written, metric in zip(KINDS, spec.metrics.values(), strict=True):
            events = metric_oracle.credited(oracle, phase, written, world.NOW_MS, name)
            for arm, found in getattr(summary, name).arms.items():
                own = [each for (own_arm, _), each in events.items() if own_arm == arm]
                rows = [(1, *metric_oracle.numerator_and_denominator(each, written)) for each in own]
                expected = np.array(rows, dtype=float).reshape(-1, 3)
                products = found.moments.get(metric.key, NO_UNITS).uncapped().products[:3, :3]
                np.testing.assert_allclose(products, expected.T @ expected, atol=1e-3, err_msg=metric.key)
                nonzero |= {metric.key} if expected[:, 1].any() else set()
    assert len(nonzero) == len(KINDS)


@pytest.mark.parametrize("most", [4, 1000])
def test_coverage_equals_the_oracle_among_as_many_units_of_each_arm(tmp_path, engine, monkeypatch, most):
    monkeypatch.setattr(catalogues, "MAX_UNITS", most)
    records, version = records_with_properties(random.Random(most), 900, units=60), world.versions()[-1]
    written, oracle = {"coverage": "item", "of": "click", "where": SEARCH}, Oracle(records, ["u2"])
    snapshot = archived(tmp_path, records)
    for phase, population in (
        (version.phase("plain"), "exposed"),
        (version.phase("triggered", 1), "triggered"),
    ):
        spec = PhaseSpec.of(phase, version)
        found = catalogues.catalogue(engine, snapshot, spec, Metric(**written), world.NOW_MS, None)
        events = metric_oracle.credited(oracle, phase, written, world.NOW_MS, population)
        units = {
            arm: sorted((unit_key("user", u), u) for own, u in events if own == arm) for arm in spec.labels
        }
        assert found.units == min(most, *map(len, units.values())) > 0
        items = {
            arm: set().union(
                *(metric_oracle.distinct_values(events[arm, u], written) for _, u in own[: found.units])
            )
            for arm, own in units.items()
        }
        assert {arm: each.items for arm, each in found.arms.items()} == {a: len(i) for a, i in items.items()}
        assert found.items == len(set().union(*items.values())) > 0


def test_clicks_that_a_ranking_metric_cannot_use_are_counted(tmp_path, engine):
    metric, first = Metric(rank="mrr", of="click"), {"unit_type": "user", "unit": "u", "time": world.START_MS}
    clicks = [("r", 2), ("r", "4"), ("r", 0), ("r", 1.5), ("r", True), (None, 1)]
    records = [first | {"type": "exposure", "arms": ["e:1:a"]}] + [
        first | {"type": "click", "request": request, "properties": f'{{"position":{json.dumps(position)}}}'}
        for request, position in clicks
    ]
    spec = PhaseSpec("e:1", "user", {"a": "e:1:a"}, {"mrr": metric}, "mrr", world.START_MS)
    summary = summarize(engine, archived(tmp_path, records), spec, spec.deciding, 0, whole=False)
    moments = summary.exposed.arms["a"].moments
    assert [moments[each.key].products[0, 1] for each in (metric, unranked_events(metric))] == [0.5, 4]
