"""A bandit's regret in a seeded simulation, beside an even split's and MABWiser's Thompson sampling."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from evenhand.assign.engine import Snapshot
from evenhand.assign.weights import PhaseWeights, Weights
from evenhand.config.loading import from_tree
from evenhand.versions import edits
from evenhand_analysis.stats.thompson import allocate
from loadtest.bench.rig import Bench, Row

RATES = np.linspace(0.02, 0.04, 8)
REQUESTS, INTERVAL, RUNS = 500_000, 1_000, 30
USERS = 50_000
EVEN_REGRET = REQUESTS * float(RATES.max() - RATES.mean())

_ARMS = [f"arm-{number}" for number in range(len(RATES))]
_BANDIT = {"kind": "bandit", "traffic": 1, "arms": [{"name": name} for name in _ARMS]}
_VERSION = edits.apply(
    None, from_tree({"layers": {"ranking": {"experiments": {"rankers": _BANDIT}}}}), author="", now_ms=0
)
[_PHASE] = _VERSION.phases


def measure(bench: Bench) -> Iterator[Row]:
    ours, theirs = (np.mean([regret(seed) for seed in range(RUNS)]) for regret in (evenhand, mabwiser))
    title = f"Clicks lost by a bandit in {REQUESTS:,} requests, mean of {RUNS} runs"
    for name, other, most in (("an even split", EVEN_REGRET, 1 / 3), ("MABWiser", theirs, 1.25)):
        result = f"{ours:,.0f} against {other:,.0f} ({ours / other:.2f}×)"
        yield Row(f"{title}: beside {name}", result, f"at most {most:.2f}×", bool(ours <= most * other))


def evenhand(seed: int, interval: int = INTERVAL) -> float:
    """The engine draws every request, and the weights move after each `interval` of them."""
    rng, snapshot = np.random.default_rng(seed), Snapshot(_VERSION)
    counts, regret = [], 0.0
    for period in range(REQUESTS // interval):
        drawn = Counter(
            snapshot.decide({"user": f"u{user}"}, {}, None, f"{seed}-{period}-{number}")[0].arm
            for number, user in enumerate(rng.integers(USERS, size=interval).tolist())
        )
        for arm, rate in zip(_ARMS, RATES, strict=True):
            counts.append(((), period, arm, drawn[arm], rng.binomial(drawn[arm], rate)))
            regret += drawn[arm] * (RATES.max() - rate)
        buckets = allocate(counts, _ARMS, _PHASE.definition.floor_buckets).overall
        weights = PhaseWeights(started_ms=_PHASE.started_ms, time_ms=period, buckets=buckets)
        snapshot.reweigh(Weights(phases={_PHASE.key: weights}))
    return regret


def mabwiser(seed: int) -> float:
    """It has no floor, so the same share of its requests is drawn evenly."""
    from mabwiser.mab import MAB, LearningPolicy

    rng, arms = np.random.default_rng(seed), list(range(len(RATES)))
    peer, regret = MAB(arms, LearningPolicy.ThompsonSampling(), seed=seed), 0.0
    explored = len(arms) * _PHASE.definition.floor_buckets / 10_000
    for period in range(REQUESTS // INTERVAL):
        drawn = rng.integers(len(arms), size=INTERVAL)
        if period:
            drawn = np.where(rng.random(INTERVAL) < explored, drawn, peer.predict(np.zeros((INTERVAL, 1))))
        peer.partial_fit(drawn, (rng.random(INTERVAL) < RATES[drawn]).astype(int))
        regret += float((RATES.max() - RATES[drawn]).sum())
    return regret
