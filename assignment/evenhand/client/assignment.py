"""The results of the client's `assign` and `interleave` calls."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import orjson

from evenhand.assign.engine import Decision


@dataclass(frozen=True, slots=True)
class LayerAssignment:
    experiment: str | None
    phase: int | None
    arm: str | None
    params: dict[str, Any]
    reason: str
    rankers: dict[str, dict[str, Any]] | None = None
    """Each arm's params, when `reason` is "interleave": run both, and pass their lists to `interleave`."""
    propensity: float | None = None
    """The chance that `arm` had, when a bandit drew it."""

    @classmethod
    def of(cls, answer: Mapping[str, Any]) -> "LayerAssignment":
        """Reads one layer of a reply, ignoring any field that a newer server has added."""
        experiment, phase, arm = answer["experiment"], answer["phase"], answer["arm"]
        rankers, propensity = answer.get("rankers"), answer.get("propensity")
        return cls(experiment, phase, arm, dict(answer["params"]), answer["reason"], rankers, propensity)


@dataclass(slots=True, eq=False, repr=False)
class Assignment(Mapping[str, Any]):
    """The parameters to serve, by name: the client's defaults, overlaid with each layer's params."""

    _params: dict[str, Any]
    _layers: list[Decision] | dict[str, LayerAssignment]
    config_version: int | None = None
    exposure: bytes | None = None
    """The event that logs this assignment, as JSON."""
    fallback: str | None = None
    """Why only the defaults are served, or None if Evenhand decided."""
    id: str = ""
    """The exposure's id. Pass it to `track` as `request`, with the events that this assignment leads to."""

    def __getitem__(self, name: str) -> Any:
        value = self._params[name]
        # Every request in an arm shares the snapshot's lists and maps.
        return value if type(value) in _IMMUTABLE else deepcopy(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        return f"Assignment({self._params!r}, fallback={self.fallback!r})"

    @property
    def layers(self) -> dict[str, LayerAssignment]:
        """Each layer's assignment, by the layer's name. It is empty after a fallback."""
        if isinstance(self._layers, list):
            # Decoding the JSON gives the caller its own copy of the params, which the snapshot shares.
            answers = orjson.loads(b"{%b}" % b",".join([each.json for each in self._layers]))
            self._layers = {name: LayerAssignment.of(answer) for name, answer in answers.items()}
        return self._layers

    @property
    def rankers(self) -> dict[str, dict[str, dict[str, Any]]]:
        """For each interleaving that the unit is in, by experiment: each arm's params."""
        layers = self.layers.values()
        return {each.experiment: each.rankers for each in layers if each.experiment and each.rankers}


@dataclass(frozen=True, slots=True)
class Interleaved:
    items: Sequence[Any]
    """The page to show."""
    arms: Sequence[str | None]
    """The ranker that a click on each item is credited to, if any."""
    reason: str | None
    exposure: bytes | None = None
    fallback: str | None = None


_IMMUTABLE = frozenset((str, int, float, bool, type(None)))
