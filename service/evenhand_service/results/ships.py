"""Reads ships from the history's notes, which also have those made before a phase recorded its own."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from evenhand.versions.model import Phase, Ship, Version
from evenhand.versions.ramp_and_ship import SHIP_NOTE
from evenhand_service.state.config_sync.version_chain import Revision

_ROLLBACK = re.compile(r"to version (\d+)")


class Shipped(NamedTuple):
    experiment: str
    ship: Ship


def ship_in(revision: Revision | Version) -> Shipped | None:
    if revision.action != "apply" or not (found := SHIP_NOTE.match(revision.note)):
        return None
    ship = Ship(arm=found[2], author=revision.author, time_ms=revision.time_ms, version=revision.version)
    return Shipped(found[1], ship)


def unrecorded_ships(version: Version, revisions: Iterable[Revision]) -> dict[str, Ship]:
    """By experiment, the ship of its latest phase that no rollback has undone. Give the latest first."""
    ships: dict[str, Ship] = {}
    in_effect = version.version
    for revision in revisions:
        if revision.version > in_effect:
            continue
        if revision.action == "rollback" and (target := _ROLLBACK.match(revision.note)):
            in_effect = int(target[1])
        elif found := ship_in(revision):
            phase = version.phase(found.experiment)
            if phase and phase.changes[0].version < revision.version:
                ships.setdefault(*found)
    return ships


def phases_with_ships(version: Version, revisions: Iterable[Revision]) -> list[Phase]:
    """The version's phases, each with its ship even if it did not record one."""
    ships, latest = unrecorded_ships(version, revisions), version.latest_phases
    return [
        each.model_copy(update={"ship": ships[each.experiment]})
        if not each.ship and each.experiment in ships and each.phase == latest[each.experiment].phase
        else each
        for each in version.phases
    ]
