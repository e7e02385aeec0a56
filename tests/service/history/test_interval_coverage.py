"""Each kind of metric's interval covers the true difference."""

import numpy as np
import pytest

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.report.comparisons import compare_means
from evenhand_analysis.stats.estimates import Pair, Sample
from evenhand_analysis.stats.sequential import Boundary
from evenhand_service.history.summaries import summarize
from tests.service.history.archives import Archived

KINDS = {
    "filtered": {"ratio": ["click", "exposure"], "where": {"surface": "search"}},
    "mean": {"mean": "purchase"},
    "ratio of sums": {"ratio": [{"sum": "purchase"}, {"count": "click"}]},
    "several types": {"sum": ["purchase", "refund"]},
    "distinct": {"distinct": "item", "of": "click"},
    "funnel": {"funnel": ["click", "purchase"], "within": "1m"},
    "mrr": {"rank": "mrr", "of": "click"},
    "ndcg": {"rank": "ndcg@5", "of": "click"},
    "precision": {"rank": "precision@3", "of": "click"},
}
START_MS, UNITS, PAIRS, ARCHIVES = 1_800_000_000_000, 500, 50, 20


def events(rng, arm, treated):
    for number in range(UNITS):
        keen, dear, deep = (
            rng.beta(2, 3) * (1.1 if treated else 1),
            rng.lognormal(2, 0.5),
            rng.uniform(0.2, 0.8),
        )
        for request in range(1 + rng.poisson(rng.lognormal(0, 0.7))):
            surface = ("search", "home")[rng.integers(2)]
            base = {"unit_type": "user", "unit": f"{arm}-{number}", "time": START_MS + request * 600_000}
            yield base | {"type": "exposure", "arms": [arm], "properties": f'{{"surface":"{surface}"}}'}
            for position in rng.geometric(deep, rng.poisson(keen)).tolist():
                clicked = {"type": "click", "request": str(request), "item": str(rng.integers(6))}
                yield base | clicked | {"properties": f'{{"position":{position},"surface":"{surface}"}}'}
                if rng.random() < keen:
                    value, time = dear * rng.lognormal(0, 0.3), base["time"] + int(rng.integers(90_000))
                    yield base | {"type": "purchase", "value": value, "time": time}
                    yield from [base | {"type": "refund", "value": -value, "time": time}] * (
                        rng.random() < 0.1
                    )


@pytest.mark.calibrate
def test_the_interval_for_one_look_covers_at_95_percent(tmp_path, engine):
    rng, metrics = np.random.default_rng(1), {name: Metric(**each) for name, each in KINDS.items()}
    labels = {str(number): f"e:1:{number}" for number in range(2 * PAIRS)}
    spec = PhaseSpec("e:1", "user", labels, metrics, "mean", START_MS)
    measures, arms = {each.key: Measure.all_for(each)[each.key] for each in metrics.values()}, []
    for run in range(ARCHIVES):
        records = [each for name, label in labels.items() for each in events(rng, label, int(name) % 2)]
        found = summarize(
            engine, Archived(tmp_path / str(run)).add(records), spec, measures, START_MS, whole=False
        )
        arms += [found.exposed.arms[name].moments for name in labels]
    for name, metric in metrics.items():
        control, treatment = ([each[metric.key] for each in arms[side::2]] for side in (0, 1))
        truth = Sample(sum(treatment[1:], treatment[0])).value - Sample(sum(control[1:], control[0])).value
        pairs = (Pair(Sample(a), Sample(b)) for a, b in zip(control, treatment, strict=True))
        intervals = [
            compare_means(each, metric, Boundary()).comparison.fixed_horizon.interval for each in pairs
        ]
        covered = np.mean([low <= truth <= high for low, high in intervals])
        print(f"{name}: {covered:.1%} of {len(intervals):,} intervals cover")
        assert 0.93 <= covered <= 0.97
