"""What a report needs from history, and which of it an answer has."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Literal, get_args
from urllib.parse import quote, unquote

import orjson
from pydantic import TypeAdapter

from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.config.model import Params
from evenhand.errors import InvalidInput, NotFound
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.decisions import REWARD
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.segmenting import DATE, DAYS
from evenhand_service.results.breakdown_names import concurrent, other_phase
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

Topic = Literal["metrics", "deciding", "trend", "interactions", "catalogue", "tried", "by"]
"""`metrics` is a running phase's exploratory metrics, or an ended phase's whole summary. `deciding` is what
a running phase's verdict reads and the live tier cannot keep."""

_TRYING = "/trying/"
_METRICS = TypeAdapter(dict[str, Metric])
_decode = lru_cache(maxsize=32)(decode)


class Query:
    """One topic of one phase. Only `metrics` is answered in several parts."""

    def __init__(
        self,
        version: Version,
        phase: Phase,
        by: str | None = None,
        *,
        topic: Topic = "metrics",
        tried: Mapping[str, Metric] | None = None,
    ) -> None:
        self.version, self.phase, self.by, self.tried = version, phase, by, dict(tried or {})
        self.topic: Topic = topic if by is None else "by"
        self.whole = phase.ended_ms is not None and self.topic == "metrics"
        trying = _TRYING + quote(_METRICS.dump_json(self.tried, exclude_none=True), safe="") if tried else ""
        suffix = {"metrics": "", "by": f"/by/{by}"}.get(self.topic, f"/{self.topic}")
        self.key = phase.key + trying + suffix

    @classmethod
    def named(cls, version: Version, key: str) -> "Query | None":
        """None if this version has no such phase or breakdown."""
        phase_key, _, rest = key.partition("/")
        experiment, _, number = phase_key.rpartition(":")
        if (phase := version.phase(experiment, int(number))) is None:
            return None
        tried = None
        if f"/{rest}".startswith(_TRYING):
            _, encoded, rest = rest.split("/", 2)
            tried = _METRICS.validate_json(unquote(encoded))
        name, _, by = rest.partition("/")
        topic = next((each for each in get_args(Topic) if each == (name or "metrics")), None)
        try:
            if by:
                other_phase(version, phase, by)
        except (InvalidInput, NotFound):
            return None
        return topic and cls(version, phase, by or None, topic=topic, tried=tried)

    @classmethod
    def standing(cls, version: Version, phase: Phase) -> list["Query"]:
        """What every report of the phase needs, the most urgent first."""
        topics: tuple[Topic, ...] = ("deciding", "trend", "metrics", "catalogue", "interactions")
        return [query for topic in topics if (query := cls(version, phase, topic=topic)).needed]

    @staticmethod
    def is_ad_hoc(key: str) -> bool:
        """Whether a reader made it up. There is no end to these, so their answers are not kept for long."""
        return _TRYING in key or "/by/property:" in key

    @property
    def single(self) -> bool:
        """Whether its answer is one part, so that all of it describes the same units."""
        return self.topic != "metrics"

    @cached_property
    def defined(self) -> dict[str, Metric]:
        """All the metrics that the report shows."""
        uses_metrics = kind_of(self.phase.definition).uses_metrics
        return self.version.metrics_of(self.phase) | self.tried if uses_metrics else {}

    @property
    def defaults(self) -> Params:
        layer = self.version.config.layers.get(self.phase.layer or "")
        return layer.defaults if layer else {}

    @cached_property
    def spec(self) -> PhaseSpec:
        spec = PhaseSpec.of(self.phase, self.version)
        if not self.tried:
            return spec
        metrics = {name: metric for name, metric in self.defined.items() if not metric.coverage}
        return spec._replace(metrics=metrics, grace_ms=max(each.grace_ms for each in self.defined.values()))

    @cached_property
    def other(self) -> Phase | None:
        """The phase whose arms a breakdown is by, if any."""
        return other_phase(self.version, self.phase, self.by) if self.by else None

    @cached_property
    def concurrent(self) -> list[Phase]:
        return concurrent(self.version, self.phase)

    @cached_property
    def fingerprint(self) -> str:
        """Stored results hold it, so it must not change. It is a hash because it covers unit ids."""
        spec = self.spec
        units = [spec.unit_type, spec.labels, spec.trigger, sorted(spec.overridden), sorted(spec.excluded)]
        if self.other or (self.by in (DATE, DAYS) and self.by not in self.version.config.dimensions):
            units.append(self.other.key if self.other else self.by)
        if spec.bandit:
            units += [spec.credited_event, list(spec.bandit.context)]
        return hashlib.sha256(orjson.dumps([spec.started_ms, spec.ended_ms, *units])).hexdigest()[:32]

    @cached_property
    def deciding(self) -> dict[str, Measure]:
        return self.spec.per_request if self.spec.bandit else self.spec.deciding

    @cached_property
    def metrics(self) -> dict[str, dict[str, Measure]]:
        """The measures of each metric that the topic covers."""
        if self.spec.bandit and self.topic == "deciding" and self.phase.ended_ms is None:
            return {REWARD: self.deciding}
        found = {name: self._measures_of(name, metric) for name, metric in self.defined.items()}
        return {name: measures for name, measures in found.items() if measures}

    def _measures_of(self, name: str, metric: Metric) -> dict[str, Measure]:
        spec, is_mean = self.spec, not (metric.quantile or metric.coverage)
        if self.topic == "deciding":
            if self.phase.ended_ms is not None or name not in (spec.primary, *spec.guardrails):
                return {}
            own = Measure.all_for(metric) | Measure.all_for(metric, spec.warmup_ms)
            return {key: each for key, each in own.items() if key in self.deciding and not each.live}
        match self.topic:
            case "metrics":
                covered = not metric.coverage and metric.key not in self.deciding
            case "trend":
                covered = is_mean and name == spec.primary
            case "interactions":
                covered = is_mean and name == spec.primary and bool(self.concurrent)
            case "catalogue":
                covered = bool(metric.coverage)
            case "tried":
                covered = name in self.tried and not metric.coverage
            case "by":
                covered = is_mean
        return (
            {key: each for key, each in Measure.all_for(metric).items() if not each.early} if covered else {}
        )

    @property
    def needed(self) -> bool:
        return self.whole or self.by is not None or bool(self.metrics)

    @property
    def ages(self) -> bool:
        """Whether time alone changes the answer, as units' windows close."""
        return self.phase.ended_ms is None and any(
            each.metric.window for each in self.measures(self.metrics).values()
        )

    @property
    def all_measures(self) -> dict[str, Measure]:
        return self.measures(self.metrics) | (self.deciding if self.whole else {})

    def measures(self, names: Iterable[str]) -> dict[str, Measure]:
        return {key: each for name in names for key, each in self.metrics[name].items()}

    def main_part(self, answer: Answer | None) -> Part | None:
        """An ended phase's whole summary, or the single part. A running phase's metrics have none."""
        if answer is None or not (self.whole or self.single):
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
        return (self.whole or self.single) and self.main_part(answer) is None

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
            if note and (answer := _decode(note)[self.key]).fingerprint == self.fingerprint:
                return answer if answer.settled or answer.erasures >= heartbeat.erasures else None
        return None
