"""Simulated searchers, whose lists come from the product's merge. docs/interleaving.md states the model."""

from dataclasses import dataclass

import numpy as np

from evenhand.interleaving import merge
from evenhand_analysis.interleaving import compare_rankers
from evenhand_analysis.stats.estimates import Pair
from tests.analysis.builders import sample

QUERIES, CANDIDATES, SHOWN = 4000, 30, 10
EXAMINED = 1 / np.arange(1, SHOWN + 1)
SIDES = {None: -1, "control": 0, "treatment": 1}


def position_based(appeal):
    return appeal * EXAMINED


def cascade(appeal):
    """Reads down the list, and leaves at the first click."""
    return appeal * np.cumprod(np.insert(1 - appeal[..., :-1], 0, 1, axis=-1), axis=-1)


def blind(appeal):
    return np.broadcast_to(0.3 * EXAMINED, appeal.shape)


@dataclass
class Catalogue:
    """By list, query and position: how likely each item is to be clicked once seen, and its credit."""

    alone: np.ndarray  # the control's list, then the treatment's
    merged: np.ndarray  # with the control first, then with the treatment first
    sides: np.ndarray


def catalogue(rng, *, shared, treatment_noise):
    """A ranker scores quality plus noise. `shared` is the correlation of the two rankers' noise."""
    quality, common, own = rng.normal(size=(3, QUERIES, CANDIDATES))
    appeal = 0.3 / (1 + np.exp(2 - 1.5 * quality))
    noises = common, treatment_noise * (shared * common + np.sqrt(1 - shared**2) * own)
    orders = np.argsort([-(quality + noise) for noise in noises])
    rankings = [{"control": a, "treatment": b} for a, b in zip(*orders.tolist(), strict=True)]
    pages = [[merge(each, first, SHOWN) for each in rankings] for first in ("control", "treatment")]
    items = np.array([[page.items for page in side] for side in pages])
    return Catalogue(
        alone=np.take_along_axis(appeal[None], orders[..., :SHOWN], -1),
        merged=np.take_along_axis(appeal[None], items, -1),
        sides=np.array([[[SIDES[arm] for arm in page.arms] for page in side] for side in pages]),
    )


def visits(rng, users, heterogeneous):
    """Each request's user and query, and how readily that user clicks."""
    if heterogeneous:
        counts, keenness = np.ceil(rng.lognormal(1.1, 1, users)).astype(int), 3 * rng.beta(1, 2, users)
    else:
        counts, keenness = np.full(users, 5), np.ones(users)
    user = np.repeat(np.arange(users), counts)
    return user, rng.integers(QUERIES, size=len(user)), keenness[user, None]


def interleaved(rng, lists, model, users, *, heterogeneous=True, heads=0.5):
    """Each user's credited clicks for the control, and for the treatment."""
    user, query, keenness = visits(rng, users, heterogeneous)
    first = (rng.random(len(user)) < heads).astype(int)
    clicked, sides = _clicks(rng, model, keenness * lists.merged[first, query]), lists.sides[first, query]
    return [np.bincount(user, (clicked & (sides == side)).sum(1), users) for side in (0, 1)]


def split(rng, lists, model, users, *, heterogeneous=True):
    """An A/B test of clicks a request, with half of the users in each arm."""
    arms = []
    for appeal in lists.alone:
        user, query, keenness = visits(rng, users // 2, heterogeneous)
        arms.append(
            (np.bincount(user, _clicks(rng, model, keenness * appeal[query]).sum(1)), np.bincount(user))
        )
    return Pair(*(sample(*arm) for arm in arms))


def _clicks(rng, model, appeal):
    if model is cascade:
        drawn = rng.random(appeal.shape) < appeal
        return drawn & (drawn.cumsum(1) == 1)
    return rng.random(appeal.shape) < model(appeal)


def advantage(rng, lists, model, *, heterogeneous=True, users=30_000):
    """The true lift, and the users that an A/B test needs divided by those that interleaving needs.

    Users needed go as (standard error / effect)². The errors are the product's, from simulated clicks. The
    effects are expected values under the model, since an estimate of so small a lift would be mostly noise.
    """
    _, query, keenness = visits(rng, users, heterogeneous)
    control, treatment = (model(keenness * appeal[query]).sum() for appeal in lists.alone)
    chances, sides = model(keenness * lists.merged[:, query]), lists.sides[:, query]
    a, b = (chances[sides == side].sum() for side in (0, 1))
    ab = split(rng, lists, model, users, heterogeneous=heterogeneous).relative
    merged = compare_rankers(*interleaved(rng, lists, model, users, heterogeneous=heterogeneous))
    gain = (ab.se / np.log(treatment / control)) ** 2 / (merged.se / ((b - a) / (a + b))) ** 2
    return treatment / control - 1, gain
