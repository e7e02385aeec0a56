"""What a breakdown can be by."""

from collections.abc import Container
from typing import Literal, NamedTuple

DATE, DAYS = "date", "days_since_exposure"


class By(NamedTuple):
    kind: Literal["dimension", "property", "date", "days_since_exposure", "experiment"]
    name: str = ""

    @classmethod
    def parse(cls, text: str, dimensions: Container[str]) -> "By | None":
        """A dimension wins over the other names."""
        prefix, _, name = text.partition(":")
        if text in dimensions:
            return cls("dimension", text)
        if text in (DATE, DAYS):
            return cls("date" if text == DATE else "days_since_exposure")
        if name and prefix in ("property", "experiment"):
            return cls("property" if prefix == "property" else "experiment", name)
        return None

    @property
    def splits_events(self) -> bool:
        """Whether a unit can be in several segments."""
        return self.kind not in ("dimension", "experiment")

    @property
    def is_time(self) -> bool:
        return self.kind in (DATE, DAYS)
