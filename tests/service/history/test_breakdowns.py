"""Breakdowns, trends and interactions equal plain Python, however the events arrived."""

import random

import numpy as np
import pytest

from evenhand_service.history import breakdowns, stored_members
from evenhand_service.history.interactions import interactions
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.trends import trend
from tests.service.history.archives import archived
from tests.service.history.shoppers import (
    DAY_MS,
    MEASURES,
    METRICS,
    NOW_MS,
    START_MS,
    Shoppers,
    assert_sums,
    delivered,
    events,
    spec_of,
)

BYS = ["date", "days_since_exposure", "property:surface", "property:country", "country", "experiment:a"]
CASES = {
    "stored": ({}, False),
    "stored, always exposed": ({}, True),
    "ended, triggered": ({"ended_ms": START_MS + 7 * DAY_MS, "trigger": "click"}, False),
}
STORED, ALWAYS_EXPOSED, ENDED = CASES


def cases(name, values, *, always_exposed=()):
    """Always being exposed only changes how exposures are read, so a few values suffice for that."""
    every = [(case, each) for case in (STORED, ENDED) for each in values]
    every += [(ALWAYS_EXPOSED, each) for each in always_exposed]
    return pytest.mark.parametrize(("shop", name), every, indirect=["shop"])


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    found = {}
    for case, (fields, always_exposed) in CASES.items():
        rng, spec, directory = random.Random(case), spec_of(**fields), tmp_path_factory.mktemp("shop")
        made = events(rng, always_exposed=always_exposed)
        found[case] = (
            archived(directory, delivered(rng, made)),
            spec,
            Shoppers(made, spec),
            MemberCache(directory / "members"),
        )
    return found


@pytest.fixture
def shop(request, shops, monkeypatch):
    monkeypatch.setattr(stored_members, "MIN_RECORDS", 1)
    return shops[request.param]


def broken_down(engine, shop, by, measures=MEASURES):
    snapshot, spec, _, cache = shop
    return breakdowns.breakdown(
        engine,
        snapshot,
        spec,
        measures,
        NOW_MS,
        by,
        other=spec_of("a"),
        dimensions=["country"],
        members=cache,
    )


def assert_breakdown(found, oracle, by, names):
    for segment, population in found.values.items():
        for name in names:
            due, key = oracle.values(by, name, segment), METRICS[name].key
            sums = {arm: each.moments[key] for arm, each in population.arms.items() if key in each.moments}
            assert sums.keys() == due.keys(), (segment, name)
            for arm, moments in sums.items():
                assert_sums(moments, due[arm].values(), (segment, name, arm))


@cases("by", BYS, always_exposed=["date", "property:surface"])
def test_every_kind_of_metric_in_every_segment(engine, shop, by):
    found, oracle = broken_down(engine, shop, by), shop[2]
    assert found.values.keys() == oracle.segments(by).keys()
    assert_breakdown(found, oracle, by, METRICS)
    for segment, population in found.values.items():
        counting = sum(oracle.counts_in(by, "revenue", unit, segment) for unit in oracle.members)
        due = oracle.segments(by)[segment] if by.startswith("property:") else counting
        assert sum(arm.units for arm in population.arms.values()) == due


@pytest.mark.parametrize("shop", [STORED], indirect=True)
def test_correlations_are_those_of_the_units_residuals(engine, shop, monkeypatch):
    """With more groups than units, nearly every unit is a group of its own."""
    monkeypatch.setattr("evenhand_service.history.event_segments.RANDOM_GROUPS", 10_007)
    by, key, oracle = "property:surface", METRICS["ctr"].key, shop[2]
    found = broken_down(engine, shop, by, {key: MEASURES[key]}).correlations[key]
    residuals = []
    for segment in found.places:
        own = oracle.values(by, "ctr", segment)["new"]
        y, d = np.array([own.get(unit, (0, 0)) for unit in oracle.members]).T
        residuals.append(y - d * y.sum() / d.sum())
    np.testing.assert_allclose(found.arms["new"], np.corrcoef(residuals), atol=1e-9)


@pytest.mark.parametrize("shop", [STORED], indirect=True)
def test_the_values_with_the_fewest_units_are_pooled(engine, shop, monkeypatch):
    monkeypatch.setattr(breakdowns, "LISTED_VALUES", 1)
    key, oracle = METRICS["ctr"].key, shop[2]
    found, listed = broken_down(engine, shop, "property:surface", {key: MEASURES[key]}), oracle.segment_of
    assert list(found.values) == ["(none)", "(other)", "search"]
    monkeypatch.setattr(
        oracle,
        "segment_of",
        lambda *given: {"": "(other)", "home": "(other)"}.get(own := listed(*given), own),
    )
    assert_breakdown(found, oracle, "property:surface", ["ctr"])


@cases("name", ["ctr", "revenue", "checkout", "returned"])
def test_a_trend_has_the_days_and_splits_each_unit_s_life_in_two(engine, shop, name):
    snapshot, spec, oracle, cache = shop
    found = trend(engine, snapshot, spec._replace(primary=name), NOW_MS, cache)
    assert (found.key, found.units) == (METRICS[name].key, len(oracle.members))
    assert_breakdown(found.by_date, oracle, "date", [name])
    assert_breakdown(found.by_day, oracle, "days_since_exposure", [name])
    for days in (1, 3):
        for arm, periods in found.periods[str(days)].items():
            earlier, later = [], []
            for unit, (own, since_ms, *_) in oracle.members.items():
                scores, split_ms = oracle.scores(name, unit), since_ms + days * DAY_MS
                if own == arm and scores is not None and split_ms <= oracle.last_ms(name):
                    earlier.append(oracle.variables(name, [s for s in scores if s[0]["time"] < split_ms]))
                    rest = [] if METRICS[name].is_share and earlier[-1][0] else scores
                    later.append(oracle.variables(name, [s for s in rest if s[0]["time"] >= split_ms]))
            assert_sums(periods.earlier, earlier, (days, arm))
            assert_sums(periods.later, later, (days, arm))
            np.testing.assert_allclose(
                periods.later.products[1:3, 3:5], np.transpose(later) @ earlier, atol=1e-9
            )


@cases("names", ["a", "abcd"])
def test_interactions_are_with_the_phases_that_share_units_and_time(engine, shop, names):
    snapshot, spec, oracle, cache = shop
    apart = [spec, spec_of("nobody"), spec_of("a", key="device:1", unit_type="device")]
    apart.append(spec_of("a", key="earlier:1", started_ms=0, ended_ms=START_MS))
    found = interactions(engine, snapshot, spec, [*apart, *map(spec_of, names)], NOW_MS, cache)
    assert list(found) == [f"{name}:1" for name in names]
    for name in names:
        assert found[f"{name}:1"].values.keys() == oracle.segments(f"experiment:{name}").keys()
        assert_breakdown(found[f"{name}:1"], oracle, f"experiment:{name}", ["ctr"])
