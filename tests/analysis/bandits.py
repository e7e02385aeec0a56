"""A simulated week of a bandit, through the product's own weights, sums and report."""

from dataclasses import replace

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.decisions import (
    BanditSums,
    Rows,
    decision_sums,
    weighted_quantiles,
    weighted_sums,
)
from evenhand_analysis.aggregates.histogram import bucket_of
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.build import build_report
from evenhand_analysis.stats.thompson import allocate
from tests.analysis.builders import METRICS, START_MS, phase_of

GUARDED = {
    "errors": Metric(ratio=("error", "exposure"), better="lower"),
    "latency_p95": METRICS["latency_p95"],
}


def bandit_phase(arms, phase=None, **experiment):
    return phase_of(
        [f"arm{n}" for n in range(arms)], phase, kind="bandit", **{"min_duration": "0s"} | experiment
    )


def report_of(phase, sums, days=7, **options):
    now_ms = START_MS + round(days * DAY_MS)
    return build_report(phase, GUARDED, Summary(bandit=sums), Completeness(now_ms), now_ms=now_ms, **options)


class Week:
    """Users return, and differ in activity, in how much they click, and in which arm they like.

    The base rate swings by half either way through the week, and so do errors and latency. `rates` are the
    arms' rates over all users at the base rate's mean. `errors` and `slowdown` are factors for each arm.
    """

    def __init__(self, seed, rates, requests=20_000, updates=42, errors=None, slowdown=None, **experiment):
        self.rng = rng = np.random.default_rng(seed)
        self.rates, self.updates, count = np.array(rates), updates, len(rates)
        self.phase = bandit_phase(count, **experiment)
        activity = rng.lognormal(0, 1.2, users := requests // 6)
        self.units = rng.choice(users, requests, p=activity / activity.sum())
        self.periods = np.arange(requests) * updates // requests
        self.swing = 1 + 0.5 * np.sin(2 * np.pi * (self.periods / updates + rng.random()))
        self._tastes = rng.gamma(2, 1 / 2, (users, 1)) * rng.gamma(8, 1 / 8, (users, count))
        self._speeds = rng.lognormal(0, 0.4, users)
        self._errors, self._slowdown = (np.array(each or [1] * count) for each in (errors, slowdown))
        self.arms, self.seen = np.zeros(requests, int), 0
        self.chances, self.clicks, self.failures, self.timings = np.zeros((4, requests))

    def reports(self, weights=None):
        """One after each update. `weights` gives those of a period, in place of Thompson sampling."""
        definition, counts, rng = self.phase.definition, [], self.rng
        names = [arm.name for arm in definition.arms]
        for period in range(self.updates):
            chances = np.array(
                weights(period) if weights else allocate(counts, names, definition.floor_buckets).overall
            )
            chances, now = chances / chances.sum(), np.flatnonzero(self.periods == period)
            arms, units, swing = rng.choice(len(names), len(now), p=chances), self.units[now], self.swing[now]
            self.arms[now], self.chances[now], self.seen = arms, chances[arms], now[-1] + 1
            self.clicks[now] = clicks = (
                rng.random(len(now)) < self.rates[arms] * self._tastes[units, arms] * swing
            )
            self.failures[now] = rng.random(len(now)) < 0.01 * self._errors[arms] * swing
            noise = rng.lognormal(0, 0.35, len(now))
            self.timings[now] = 40 * self._slowdown[arms] * self._speeds[units] * swing * noise
            counts += [
                ((), period, name, (arms == n).sum(), clicks[arms == n].sum()) for n, name in enumerate(names)
            ]
            yield report_of(self.phase, self.sums(), 7 * (period + 1) / self.updates)

    def sums(self):
        order, count = np.argsort(self.units[: self.seen], kind="stable"), len(self.rates)
        rows, open_arms = (
            Rows(self.units[order], self.arms[order], self.chances[order], count),
            np.full(self.seen, count),
        )
        found = decision_sums(rows, open_arms, self.clicks[order], np.full(self.seen, START_MS), {})
        if not self.phase.definition.guardrails:
            return found
        failures = weighted_sums(rows, open_arms, self.failures[order], np.ones(self.seen))
        timings = {
            f"arm{n}": each for n, each in enumerate(weighted_quantiles(rows, bucket_of(self.timings[order])))
        }
        errors, latency = (metric.key for metric in GUARDED.values())
        return replace(found, quantiles={latency: timings}) + BanditSums(measures={errors: failures})

    def true_rates(self):
        """Over the time so far."""
        return self.rates * self.swing[: self.seen].mean()

    def true_gain(self):
        """The expected rewards of the arms that were drawn, beyond those of an even split."""
        drawn = self.rates[self.arms[: self.seen]]
        return float((drawn - self.rates.mean()) @ self.swing[: self.seen])

    def has_naive_winner(self):
        """Whether the highest plain rate beats every other one in a 5% z-test over requests."""
        arms, count = self.arms[: self.seen], len(self.rates)
        trials = np.maximum(np.bincount(arms, minlength=count), 1)
        rates = np.bincount(arms, self.clicks[: self.seen], count) / trials
        best, others = rates.argmax(), np.arange(count) != rates.argmax()
        pooled = (rates * trials + rates[best] * trials[best]) / (trials + trials[best])
        se = np.sqrt(pooled * (1 - pooled) * (1 / trials + 1 / trials[best]))
        return bool((rates[best] - rates > 1.96 * se)[others].all())


def watch(week):
    """What happened at any of a week's looks."""
    seen = dict.fromkeys(("winner", "behind", "naive", "missed", "missed_gain", "alarm", "removal"), False)
    for report in week.reports():
        arms, gain = report.bandit.arms.values(), report.bandit.gain
        rates = zip(arms, week.true_rates(), strict=True)
        now = {
            "winner": any(arm.standing == "best" for arm in arms),
            "behind": any(arm.standing == "behind" for arm in arms),
            "naive": week.has_naive_winner(),
            "missed": any(
                arm.interval and not arm.interval[0] <= rate <= arm.interval[1] for arm, rate in rates
            ),
            "missed_gain": bool(gain) and not gain.interval[0] <= week.true_gain() <= gain.interval[1],
            "alarm": report.health["propensities"].status == "fail",
            "removal": bool(report.halts),
        }
        seen = {name: seen[name] or now[name] for name in seen}
    return seen | {"shipped": report.verdict.arm}
