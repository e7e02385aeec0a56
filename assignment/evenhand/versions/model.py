"""A config version: the applied config, its bucket allocations and every phase so far."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from evenhand.bucketing import BUCKETS, bucket_count
from evenhand.config.fields import OMITTED_IF_EMPTY, Model
from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.config.model import Config, Experiment
from evenhand.versions.allocation import Allocation, Ranges, size

FORMAT = 3

Action = Literal["apply", "halt", "rollback"]


class Change(Model):
    version: int
    time_ms: int
    author: str
    summary: str


class Halt(Model):
    author: str
    reason: str
    evidence: JsonValue = None


class RemovedArm(Model):
    """A bandit's arm that is no longer drawn. The config snapshot has only the first two fields."""

    time_ms: int
    version: int
    author: str = ""
    reason: str = ""
    evidence: JsonValue = None


class Ship(Model):
    arm: str
    author: str
    time_ms: int
    version: int


class Pause(Model):
    author: str
    reason: str
    time_ms: int


class RampState(Model):
    first_traffic: float  # the phase's traffic when it gained its ramp
    since_ms: int  # when that was, or when the traffic last rose
    pause: Pause | None = None


class Phase(Model):
    experiment: str
    phase: int
    layer: str | None  # None for the holdout
    unit_type: str
    definition: Experiment  # the latest while it ran, but `owner`, `tags` and `conclusion` can change later
    started_ms: int
    ended_ms: int | None = None
    status: Literal["running", "stopped", "halted"] = "running"
    halt: Halt | None = None
    overridden: tuple[str, ...] = ()  # every unit ever overridden in it, sorted; never analysed
    changes: tuple[Change, ...] = ()
    final_metrics: dict[str, Metric] = Field(default_factory=dict)  # as defined when it ended
    ship: Annotated[Ship | None, OMITTED_IF_EMPTY] = None  # the last ship, unless it was rolled back
    removed_arms: Annotated[dict[str, RemovedArm], OMITTED_IF_EMPTY] = Field(default_factory=dict)
    ramp: Annotated[RampState | None, OMITTED_IF_EMPTY] = None  # set while its definition has a ramp

    @property
    def key(self) -> str:
        return f"{self.experiment}:{self.phase}"

    @property
    def share(self) -> float:
        """The phase's share of its layer, or for the holdout, the share of all units that is held out."""
        held = bucket_count(self.definition.traffic) if self.layer else self.definition.arms[0].weight
        return held / BUCKETS

    @property
    def rankers(self) -> tuple[str, ...]:
        return kind_of(self.definition).rankers(self.definition)

    @property
    def draws_per_request(self) -> bool:
        return kind_of(self.definition).draws_per_request

    @property
    def open_arms(self) -> list[str]:
        return [arm.name for arm in self.definition.arms if arm.name not in self.removed_arms]

    @property
    def paused(self) -> bool:
        return bool(self.ramp and self.ramp.pause)

    def label(self, arm: str) -> str:
        return f"{self.experiment}:{self.phase}:{arm}"


class OutsideChange(Model):
    """A value in which the config differs from the file, and the version that made it so."""

    path: tuple[str, ...]
    version: int
    author: str


class AppliedFile(Model):
    """The file that was last applied, which the next one is compared with."""

    config: Config | None = None  # None while it equals the version's own
    stated_version: int | None = None  # its `version` key, if it had one
    outside_changes: tuple[OutsideChange, ...] = ()
    # Outside changes back to the file's value. A file that was pulled before one would undo it.
    reverts: Annotated[tuple[OutsideChange, ...], OMITTED_IF_EMPTY] = ()


class Version(Model):
    format: int = FORMAT
    version: int
    time_ms: int
    author: str
    action: Action
    note: str = ""
    config: Config
    phases: list[Phase]  # in the order that they started
    allocations: dict[str, Allocation] = Field(default_factory=dict)  # by layer
    # None until a file is applied in format 2.
    file: Annotated[AppliedFile | None, OMITTED_IF_EMPTY] = None
    # The version whose config was read, edited and sent back to make this one.
    edited_from: Annotated[int | None, OMITTED_IF_EMPTY] = None

    @field_validator("format")
    @classmethod
    def _is_readable(cls, number: int) -> int:
        if number > FORMAT:
            raise ValueError(
                f"the config is stored in format {number}, newer than {FORMAT}. Upgrade Evenhand."
            )
        return number

    @cached_property
    def latest_phases(self) -> dict[str, Phase]:
        """Each experiment's latest phase. Only these can be running."""
        return {phase.experiment: phase for phase in self.phases}

    @cached_property
    def running_phases(self) -> list[Phase]:
        """In the order that they started."""
        return [phase for phase in self.phases if phase.status == "running"]

    @cached_property
    def running_bandits(self) -> list[Phase]:
        return [phase for phase in self.running_phases if phase.draws_per_request]

    @cached_property
    def _numbered_phases(self) -> dict[tuple[str, int], Phase]:
        return {(phase.experiment, phase.phase): phase for phase in self.phases}

    @cached_property
    def phases_by_label(self) -> dict[str, Phase]:
        """Phases by their arm labels. Interleavings are left out, because assign never labels them."""
        return {
            p.label(arm): p for p in self.phases for arm in kind_of(p.definition).assigned_arms(p.definition)
        }

    @cached_property
    def last_interleavings(self) -> dict[str, Phase]:
        """For each experiment that has run as an interleaving, the last phase in which it did."""
        return {phase.experiment: phase for phase in self.phases if phase.rankers}

    @cached_property
    def interleavings(self) -> dict[str, tuple[str, ...]]:
        """The arms of every past, present or draft interleaving, so a start or a stop fails no request."""
        started = [(name, phase.definition) for name, phase in self.last_interleavings.items()]
        waiting = [(entry.name, entry.definition) for entry in self.config.entries()]
        return {name: arms for name, each in waiting + started if (arms := kind_of(each).rankers(each))}

    @cached_property
    def holdouts(self) -> list[Phase]:
        """Every phase of every holdout so far."""
        return [phase for phase in self.phases if phase.layer is None]

    @cached_property
    def valued_events(self) -> frozenset[str]:
        """The event types whose `value` a metric reads."""
        metrics = self.config.metrics.values()
        return frozenset(name for metric in metrics for name in metric.valued_events)

    @property
    def holdout(self) -> Phase | None:
        """The holdout's phase, while it runs."""
        phase = self.phase(self.config.holdout.name) if self.config.holdout else None
        return phase if phase and phase.status == "running" else None

    def phase(self, experiment: str, number: int | None = None) -> Phase | None:
        """That phase of the experiment, or its latest."""
        if number is None:
            return self.latest_phases.get(experiment)
        return self._numbered_phases.get((experiment, number))

    def shipped(self, experiment: str) -> Ship | None:
        """The ship of the experiment's latest phase, if it has one."""
        phase = self.phase(experiment)
        return phase.ship if phase else None

    def buckets(self, layer: str, experiment: str) -> Ranges:
        return self.allocations[layer].held.get(experiment, ())

    def free_share(self, layer: str) -> float:
        return size(self.allocations[layer].free) / BUCKETS if layer in self.allocations else 1

    def metrics_of(self, phase: Phase) -> dict[str, Metric]:
        """What a phase reports, the primary first. An ended one keeps the definitions that it ended with."""
        defined = self.config.metrics | phase.final_metrics
        experiment = phase.definition
        # Where guardrails alone decide, the default primary metric was chosen by nobody.
        chosen = experiment.primary != Experiment.model_fields["primary"].default
        named = (*experiment.guardrails, *[experiment.primary] * chosen)
        others = defined if experiment.metrics is None else experiment.metrics
        return {name: defined[name] for name in (experiment.lead_metric, *named, *others)}

    def as_file(self) -> dict[str, Any]:
        """The config in a file's shape, with `version` and each experiment's `buckets`. It loads again."""
        shown = self.config.model_dump(mode="json", exclude_none=True)
        for layer_name, layer in shown["layers"].items():
            for name, experiment in layer["experiments"].items():
                experiment["buckets"] = [list(each) for each in self.buckets(layer_name, name)]
        return {"version": self.version, **shown}


EMPTY_VERSION = Version(version=0, time_ms=0, author="", action="apply", config=Config(), phases=[])
"""The first apply is an edit of this. The client validates calls against it, so no edit makes one raise."""
