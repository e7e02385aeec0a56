"""The one note that holds unit ids: those of outliers, by key, for the reports that people read."""

from pydantic import BaseModel

from evenhand_service.state.stores import Store

UNIT_IDS = ("history", "unit-ids")
WANTED = "unit-ids-wanted"
"""Requests, by a unit's key. The value is the key of a phase that the unit is in."""
MAX_IDS = 1_000


class UnitIds(BaseModel, frozen=True):
    erasures: int = 0
    """How many erasures had been made when they were looked up."""
    ids: dict[str, str | None] = {}
    """None for a unit that the archive does not hold."""

    def adding(self, found: dict[str, str | None]) -> "UnitIds":
        return UnitIds(erasures=self.erasures, ids=dict(list((self.ids | found).items())[-MAX_IDS:]))


def read_unit_ids(store: Store, erasures: int) -> UnitIds:
    """Those that predate an erasure count as absent."""
    stored = UnitIds.model_validate_json(note) if (note := store.note(*UNIT_IDS)) else None
    return stored if stored and stored.erasures >= erasures else UnitIds(erasures=erasures)
