"""What a report needs from history, and which of it an answer has."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import orjson

from evenhand.config.kinds import kind_of
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.state.history_answers import (
    ANSWERS,
    SETTLED_ANSWERS,
    Answer,
    DamagedAnswer,
    Part,
    decode,
)
from evenhand_service.state.history_status import Heartbeat
from evenhand_service.state.stores import Store

_BY = "/by/"


class Query:
    """A running phase's exploratory metrics, an ended phase's whole summary, or a breakdown of either."""

    def __init__(self, version: Version, phase: Phase, by: str | None = None) -> None:
        self.version, self.phase, self.by = version, phase, by
        self.key = phase.key if by is None else f"{phase.key}{_BY}{by}"
        self.whole = phase.ended_ms is not None and by is None

    @classmethod
    def named(cls, version: Version, key: str) -> "Query | None":
        """None if this version has no such phase or dimension."""
        phase_key, _, by = key.partition(_BY)
        experiment, _, number = phase_key.rpartition(":")
        phase = version.phase(experiment, int(number))
        known = phase is not None and (not by or by in version.config.dimensions)
        return cls(version, phase, by or None) if phase and known else None

    @cached_property
    def spec(self) -> PhaseSpec:
        return PhaseSpec.of(self.phase, self.version)

    @cached_property
    def fingerprint(self) -> str:
        """Stored results hold it, so it must not change. It is a hash because it covers unit ids."""
        spec = self.spec
        units = [spec.unit_type, spec.labels, spec.trigger, sorted(spec.overridden), sorted(spec.excluded)]
        return hashlib.sha256(orjson.dumps([spec.started_ms, spec.ended_ms, *units])).hexdigest()[:32]

    @cached_property
    def deciding(self) -> dict[str, Measure]:
        return self.spec.deciding

    @cached_property
    def metrics(self) -> dict[str, dict[str, Measure]]:
        """Each metric's measures. Outside a breakdown, those that the deciding sums serve are left out."""
        found = {}
        for name, metric in self.spec.metrics.items() if kind_of(self.phase.definition).uses_metrics else ():
            if (metric.key not in self.deciding) if self.by is None else not metric.quantile:
                found[name] = {key: each for key, each in Measure.all_for(metric).items() if not each.early}
        return found

    @property
    def needed(self) -> bool:
        return self.whole or self.by is not None or bool(self.metrics)

    @property
    def ages(self) -> bool:
        """Whether time alone changes the answer, as units' windows close."""
        return self.phase.ended_ms is None and any(self.spec.metrics[name].window for name in self.metrics)

    @property
    def all_measures(self) -> dict[str, Measure]:
        return self.measures(self.metrics) | (self.deciding if self.whole else {})

    def measures(self, names: Iterable[str]) -> dict[str, Measure]:
        return {key: each for name in names for key, each in self.metrics[name].items()}

    def main_part(self, answer: Answer | None) -> Part | None:
        """An ended phase's whole summary, or a breakdown. Other answers have only the metrics' own parts."""
        if answer is None or not (self.whole or self.by):
            return None
        return answer.part_with(self.deciding, whole=True) if self.whole else answer.part_with(())

    def parts(self, answer: Answer | None) -> dict[str, Part]:
        """The part that serves each metric, where there is one."""
        found = ((name, answer and answer.part_with(measures)) for name, measures in self.metrics.items())
        return {name: part for name, part in found if part}

    def used_parts(self, answer: Answer | None) -> list[Part]:
        used = {id(part): part for part in (self.main_part(answer), *self.parts(answer).values()) if part}
        return list(used.values())

    def lacks_main_part(self, answer: Answer | None) -> bool:
        return bool(self.whole or self.by) and self.main_part(answer) is None

    def lacking(self, answer: Answer | None) -> list[str]:
        found = self.parts(answer)
        return [name for name in self.metrics if name not in found]

    def is_answered(self, answer: Answer | None) -> bool:
        """Whether nothing is missing that could be computed."""
        return bool(answer and answer.frozen) or not (self.lacks_main_part(answer) or self.lacking(answer))

    def note(self, store: Store) -> bytes | None:
        settled = store.note(SETTLED_ANSWERS, self.key) if self.phase.ended_ms is not None else None
        return settled or store.note(ANSWERS, self.key)

    def answer_in(self, note: bytes | None, heartbeat: Heartbeat) -> Answer | None:
        """None if it was computed for other units or before an erasure, or cannot be read."""
        with suppress(DamagedAnswer, NewerFormat):
            if note and (answer := decode(note)[self.key]).fingerprint == self.fingerprint:
                return answer if answer.settled or answer.erasures >= heartbeat.erasures else None
        return None
