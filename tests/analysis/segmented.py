"""Breakdowns and interactions from arrays of per-unit values."""

import numpy as np

from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.aggregates.segmenting import RANDOM_GROUPS, correlations_of
from evenhand_analysis.aggregates.summary import ArmSummary, Breakdown, Correlations, Population
from evenhand_analysis.report.build import plan_of
from tests.analysis.builders import METRICS, phase_of, running_sums

ARMS, KEY = ("control", "treatment"), METRICS["ctr"].key
PHASE = phase_of(primary="ctr")
PLAN = plan_of(PHASE, {"ctr": METRICS["ctr"]})


def summed(clicks, exposures):
    moments = Moments(running_sums(clicks[exposures > 0], exposures[exposures > 0])[0])
    return ArmSummary(moments.units, moments={KEY: moments})


def surfaces(rng, users, lifts):
    """For each arm, clicks and exposures by surface and user. Keen users click on every surface."""
    for factors in (np.ones(len(lifts)), 1 + np.asarray(lifts)):
        exposures = rng.poisson(rng.lognormal(1, 0.7, users), (len(lifts), users)).astype(float)
        rates = np.linspace(0.1, 0.3, len(lifts)) * factors
        yield rng.poisson(exposures * rates[:, None] * rng.gamma(1, 1, users)).astype(float), exposures


def of_events(arms, users=None):
    """As history gives it, for the first `users` of each arm."""
    arms = {name: [each[:, :users] for each in own] for name, own in zip(ARMS, arms, strict=True)}
    count, users = arms["control"][0].shape
    groups = np.arange(users) % RANDOM_GROUPS
    correlations = {
        name: correlations_of(*(np.array([np.bincount(groups, row) for row in each]) for each in own))
        for name, own in arms.items()
    }
    values = {
        f"s{row}": Population({name: summed(y[row], d[row]) for name, (y, d) in arms.items()})
        for row in range(count)
    }
    return Breakdown(values, {KEY: Correlations({f"s{row}": row for row in range(count)}, correlations)})


def concurrent(rng, users, experiments, interaction=0.0):
    """Each user's arms, clicks and exposures. All experiments have effects; the first two may interact."""
    arms, exposures = rng.integers(2, size=(experiments, users)), 1.0 + rng.poisson(4, users)
    rates = (
        0.1
        * rng.gamma(2, 0.5, users)
        * 1.08 ** arms.sum(axis=0)
        * (1 + interaction * arms[0] * (2 * arms[1] - 1))
    )
    return arms, rng.poisson(exposures * rates).astype(float), exposures


def by_others(arms, clicks, exposures, own=0):
    """The `Interactions` of one experiment."""

    def population(others):
        cells = {name: others & (arms[own] == index) for index, name in enumerate(ARMS)}
        return Population({name: summed(clicks[rows], exposures[rows]) for name, rows in cells.items()})

    return {
        f"e{other}:1": Breakdown({name: population(arms[other] == index) for index, name in enumerate(ARMS)})
        for other in range(len(arms))
        if other != own
    }
