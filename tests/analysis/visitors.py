"""Users who arrive and come back, with an effect that depends on their days since exposure, watched daily."""

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.periods import EARLIER_DAYS, PeriodSums
from evenhand_analysis.aggregates.summary import Summary, Trend
from evenhand_analysis.report.sources import Dated, Sources
from tests.analysis.builders import METRICS, START_MS, arm, measured, report_of

CLICKS = {"ctr": METRICS["ctr"], "clicks": Metric(count="click"), "clicked": Metric(any="click")}
ARMS = ("control", "treatment")


def novelty(age):
    return np.where(age < 1, 1.4, 0.92)


def steady(lift):
    return lambda age: 1 + lift


class Visitors:
    """Each arm has `users` by the last day. A user's later visits come `returns` a day, on average."""

    def __init__(self, rng, users, days, effect, *, returns=0.4, rate=0.1, cohort=False, more_returns=0.0):
        """With `more_returns`, the treatment brings back as many more users, who seldom click."""
        self.arms = []
        for treated in (False, True):
            arrival = rng.random(users) * (1 if cohort else days)
            activity, keen = returns * rng.lognormal(-0.5, 1, users), rng.gamma(2, rate / 2, users)
            activity += treated * more_returns * returns * 3 * (keen < np.quantile(keen, 1 / 3))
            user = np.repeat(np.arange(users), 1 + rng.poisson(activity * (days - arrival)))
            age = (np.diff(user, prepend=-1) == 0) * rng.random(len(user)) * (days - arrival[user])
            clicks = rng.poisson(2 * keen[user] * (effect(age) if treated else 1))
            cells = (np.digitize(age, EARLIER_DAYS) * days + (arrival[user] + age).astype(int)) * users + user
            shape = (len(EARLIER_DAYS) + 1, days, users)
            totals = [
                np.bincount(cells, each, np.prod(shape)).reshape(shape) for each in (clicks, 2 + 0 * age)
            ]
            self.arms.append((arrival, [each.cumsum(axis=1) for each in totals]))

    def totals(self, metric, day):
        """For each arm: the users' last days, and their totals within each of EARLIER_DAYS and in all."""
        for arrival, totals in self.arms:
            joined = arrival < day
            own = [each[:, day - 1, joined].cumsum(axis=0) for each in totals[: len(metric.terms)]]
            yield (day - arrival[joined]).astype(int), list(zip(*own, strict=True))

    def trend(self, metric, day):
        sums, units = PeriodSums(metric, ARMS), 0
        for index, (last_days, spans) in enumerate(self.totals(metric, day)):
            sums.add(np.full(len(last_days), index), last_days, spans[-1], spans[:-1])
            units += len(last_days)
        return Trend(metric.key, units, periods=sums.periods())

    def report(self, phase, day, sources=None):
        metric = CLICKS[phase.definition.primary]
        arms = [arm(len(days), measured(metric, *spans[-1])) for days, spans in self.totals(metric, day)]
        return report_of(arms, phase, days=day, metrics=CLICKS, sources=sources or self.sources(phase, day))

    def sources(self, phase, day):
        trend = self.trend(CLICKS[phase.definition.primary], day)
        return Sources(trend=Dated(Summary(trend=trend), START_MS + day * DAY_MS), expects_trend=True)

    def ships(self, phase, days):
        """The first day with a ship, without the rule on fading effects and with it. None for no ship."""
        plain = None
        for day in range(max(1, phase.definition.min_duration_ms // DAY_MS), days + 1):
            report = self.report(phase, day, Sources())
            if report.verdict.decision == "ship":
                plain = plain or day
                if self.report(phase, day).verdict.decision == "ship":
                    return plain, day
            elif report.verdict.decision != "keep_running":
                break
        return plain, None
