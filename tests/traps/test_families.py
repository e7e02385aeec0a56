"""No family of traps ships: a few seeded runs of each by default, and many under `make calibrate`."""

import zlib

import numpy as np
import pytest

from tests.traps.families import FAMILIES
from tests.traps.site import Site

SPLITS = [(1, 1), (1, 1), (4, 1), (9, 1), (1, 4)]
HARMLESS = ("peeking", "ramp_meets_a_sale", "many_arms")
"""The arms are alike and nothing is broken, so these ship as often as α allows."""


def ships(name, run, *, as_first_seen=False, most_users=80_000):
    """At a random size, split and strength; or as the defect was first seen, on 20,000 users."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), run, as_first_seen])
    fill, settings = FAMILIES[name]
    users = 20_000 if as_first_seen else round(np.exp(rng.uniform(np.log(5000), np.log(most_users))))
    site = Site(rng, users, **{"weights": SPLITS[rng.integers(len(SPLITS))]} | settings)
    fill(site, 1.0 if as_first_seen else rng.uniform(0.5, 1.5))
    return site.ships()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_trap_does_not_ship(name):
    assert not ships(name, 0, as_first_seen=True)
    assert not ships(name, 0, most_users=15_000)


@pytest.mark.calibrate
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_rarely_ships(name, show):
    runs, first_seen_runs = (200, 0) if name in HARMLESS else (60, 15)
    varied = sum(ships(name, run) for run in range(runs))
    first_seen = sum(ships(name, run, as_first_seen=True) for run in range(first_seen_runs))
    show(f"{name}: {varied} of {runs} ship, and {first_seen} of {first_seen_runs} as first seen")
    assert varied <= 0.05 * runs
    assert not first_seen
