"""Stores a version's phases as a delta against those of an earlier version, its base.

The base is the version before, except that every 32nd version is based on the one 32 before it. So a
version is rebuilt from at most 31 others and one in every 32, and each change to a phase is stored twice.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, count
from operator import is_not
from typing import Self

from evenhand.config.fields import Model
from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase

FIRST_FORMAT = 3
"""A version in an earlier format is stored whole."""
SPAN = 32


def base_number(number: int) -> int:
    """Zero stands for no version, which has no phases."""
    return number - (1 if number % SPAN else SPAN)


class _ChangedPhase(Model):
    position: int
    phase: Phase  # without its `final_metrics` and its earlier `changes`
    earlier_changes: int  # how many it shares with the base's phase at this position
    final_metrics: tuple[int, ...]  # indexes into the delta's `metrics`


class PhaseDelta(Model):
    count: int
    changed: tuple[_ChangedPhase, ...]
    # Each name with its definition as JSON text, so that all ended phases share one parsed copy.
    metrics: tuple[tuple[str, str], ...]

    @classmethod
    def between(cls, base: Sequence[Phase], phases: Sequence[Phase]) -> Self:
        changed, metrics = [], dict[tuple[str, str], int]()
        replaced = compress(count(), map(is_not, base, phases))
        for position in (*replaced, *range(len(base), len(phases))):
            phase, old = phases[position], base[position] if position < len(base) else None
            if old == phase:
                continue
            shared = len(old.changes) if old and phase.changes[: len(old.changes)] == old.changes else 0
            indexes = tuple(
                metrics.setdefault((name, metric.model_dump_json()), len(metrics))
                for name, metric in phase.final_metrics.items()
            )
            rest = phase.model_copy(update={"changes": phase.changes[shared:], "final_metrics": {}})
            changed.append(
                _ChangedPhase(position=position, phase=rest, earlier_changes=shared, final_metrics=indexes)
            )
        return cls(count=len(phases), changed=tuple(changed), metrics=tuple(metrics))

    def applied_to(self, base: Sequence[Phase]) -> list[Phase]:
        """Phases that have not changed are the base's own objects."""
        phases = list(base[: self.count])
        metrics = [(name, _metric(text)) for name, text in self.metrics]
        for each in self.changed:
            updates: dict[str, object] = {
                "final_metrics": dict(metrics[index] for index in each.final_metrics)
            }
            if each.earlier_changes:
                old = base[each.position]
                updates["changes"] = old.changes[: each.earlier_changes] + each.phase.changes
                if old.definition.model_dump_json() == each.phase.definition.model_dump_json():
                    updates["definition"] = old.definition
            phase = each.phase.model_copy(update=updates)
            phases[each.position : each.position + 1] = [phase]
        if len(phases) != self.count:
            raise ValueError(f"A version has {self.count} phases, but {len(phases)} were found.")
        return phases


@lru_cache(maxsize=1024)
def _metric(text: str) -> Metric:
    return Metric.model_validate_json(text)
