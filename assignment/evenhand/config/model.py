"""The config's models: layers, experiments, arms and the holdout. `validation` has cross-field rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictStr, field_validator

from evenhand.bucketing import BUCKETS, arm_limits, bucket_count
from evenhand.config.fields import (
    OMITTED_IF_EMPTY,
    Duration,
    Key,
    Model,
    Name,
    Number,
    Unit,
    duration_ms,
    omitted_if,
)
from evenhand.config.metrics import BUILT_IN, Guardrail, Metric
from evenhand.config.targeting import Rule
from evenhand.errors import FieldPath

DEFAULT_UNIT_TYPE = "user"
MAX_LAYERS = 500
MAX_ARMS = 100
MAX_CONTEXTS = 250
"""How many of a bandit's contexts can have weights of their own."""
MAX_DIMENSIONS = 20
MAX_EXCLUDED_UNITS = 1000
MAX_OWNERS = 100
MAX_TAGS = 50
MAX_STEPS = 50
MIN_RETENTION = "1d"


def _share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"{share:g} is not a share. Write a number from 0 to 1, such as 0.5 for 50%.")
    if share and not bucket_count(share):
        raise ValueError(f"{share:g} is less than one bucket. Use at least {1 / BUCKETS}.")
    return share


def _retention(duration: str) -> str:
    if duration_ms(duration) < duration_ms(MIN_RETENTION):
        raise ValueError(
            f"{duration} is too short, since events are deleted by whole dates. Use at least "
            f"{MIN_RETENTION}, or remove `retention` to keep them for ever."
        )
    return duration


Retention = Annotated[Duration, AfterValidator(_retention)]
Share = Annotated[Number, AfterValidator(_share), Field(json_schema_extra={"minimum": 0, "maximum": 1})]
Effect = Annotated[Number, Field(gt=0, le=1000)]
Count = Annotated[int, Field(strict=True, ge=1, le=1_000_000_000)]
Prose = Annotated[StrictStr, Field(max_length=10_000), BeforeValidator(lambda x: "" if x is None else x)]
"""YAML reads a key with nothing after it as null."""
Person = Annotated[StrictStr, Field(min_length=1, max_length=256)]
"""A person's, a token's or a group's name."""
Params = dict[Key, JsonValue]
Kind = Literal["ab", "interleaving", "bandit"]
Goal = Literal["improve", "no_harm"]


class Arm(Model):
    name: Name
    weight: Count = 1
    params: Params = Field(default_factory=dict)


class Ramp(Model):
    """The shares that the service raises an experiment's `traffic` to, one step at a time."""

    to: Annotated[tuple[Share, ...], Field(min_length=1, max_length=MAX_STEPS)]
    every: Duration
    then: Annotated[Literal["ship"] | None, OMITTED_IF_EMPTY] = None

    @property
    def every_ms(self) -> int:
        return duration_ms(self.every)

    def steps_above(self, traffic: float) -> list[float]:
        return [share for share in self.to if bucket_count(share) > bucket_count(traffic)]


class Experiment(Model):
    description: Prose = ""
    hypothesis: Prose = ""
    owner: Annotated[Person | None, OMITTED_IF_EMPTY] = None
    tags: Annotated[tuple[Key, ...], Field(max_length=MAX_TAGS), OMITTED_IF_EMPTY] = ()
    conclusion: Annotated[Prose, OMITTED_IF_EMPTY] = ""
    kind: Kind = "ab"
    traffic: Share
    arms: Annotated[tuple[Arm, ...], Field(min_length=2, max_length=MAX_ARMS)]
    targeting: dict[Key, Rule] = Field(default_factory=dict)
    overrides: dict[Unit, Name] = Field(default_factory=dict)
    trigger: Name | None = None
    reward: Annotated[Name | None, OMITTED_IF_EMPTY] = None
    goal: Annotated[Goal, omitted_if(lambda goal: goal == "improve")] = "improve"
    every: Annotated[Duration | None, OMITTED_IF_EMPTY] = None
    context: Annotated[tuple[Name, ...], Field(max_length=MAX_DIMENSIONS), OMITTED_IF_EMPTY] = ()
    floor: Annotated[Annotated[Share, Field(gt=0)] | None, OMITTED_IF_EMPTY] = None
    primary: Name = "ctr"
    metrics: tuple[Name, ...] | None = None
    mde: Effect | None = None
    min_duration: Duration = "7d"
    max_duration: Duration | None = None
    guardrails: dict[Name, Guardrail] = Field(default_factory=dict)
    warmup: Annotated[Duration | None, OMITTED_IF_EMPTY] = None
    ramp: Annotated[Ramp | None, OMITTED_IF_EMPTY] = None
    status: Literal["draft", "running", "stopped"] = "running"
    phase: Count = 1

    @property
    def min_duration_ms(self) -> int:
        return duration_ms(self.min_duration)

    @property
    def max_duration_ms(self) -> int | None:
        return None if self.max_duration is None else duration_ms(self.max_duration)

    @property
    def lead_metric(self) -> str:
        """The metric that a report leads with: the primary, or a guardrail if those alone decide."""
        deciding = [name for name, guardrail in self.guardrails.items() if not guardrail.halt_only]
        if self.goal == "improve" or self.primary in deciding or not deciding:
            return self.primary
        return deciding[0]

    @property
    def final_traffic(self) -> float:
        """The share of its layer that it has once any ramp is over."""
        return max(self.traffic, *self.ramp.to) if self.ramp else self.traffic

    @property
    def credited_event(self) -> str:
        return self.reward or "click"

    @property
    def every_ms(self) -> int:
        """How often a bandit's weights move."""
        return duration_ms(self.every or "1m")

    @property
    def floor_buckets(self) -> int:
        """The least that a bandit gives each arm. By default it is a tenth of an even split."""
        return bucket_count(self.floor or 0.1 / len(self.arms))

    @property
    def warmup_ms(self) -> int:
        return duration_ms(self.warmup or "0s")

    @property
    def arm_limits(self) -> list[int]:
        return arm_limits([arm.weight for arm in self.arms])

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that any arm sets."""
        return list(dict.fromkeys(name for arm in self.arms for name in arm.params))


class Layer(Model):
    owners: Annotated[tuple[Person, ...], Field(max_length=MAX_OWNERS), OMITTED_IF_EMPTY] = ()
    unit_type: Name = DEFAULT_UNIT_TYPE
    defaults: Params = Field(default_factory=dict)
    experiments: dict[Name, Experiment] = Field(default_factory=dict)

    @property
    def parameters(self) -> set[str]:
        return set(self.defaults).union(*(each.parameters for each in self.experiments.values()))


class Holdout(Model):
    """Units that join no experiment and keep `params`, to show what all launches added up to."""

    name: Name
    description: Prose = ""
    traffic: Annotated[Share, Field(gt=0, le=1 - 1 / BUCKETS)]
    params: Params = Field(default_factory=dict)
    unit_type: Name = DEFAULT_UNIT_TYPE
    primary: Name = "ctr"
    phase: Count = 1

    def as_experiment(self) -> Experiment:
        """The holdout as it is analysed: the held-out units are the control, and weights are buckets."""
        held = bucket_count(self.traffic)
        arms = (
            Arm(name="holdout", weight=held, params=self.params),
            Arm(name="everyone_else", weight=BUCKETS - held),
        )
        return Experiment(
            description=self.description, traffic=1, arms=arms, primary=self.primary, phase=self.phase
        )


@dataclass(frozen=True)
class Entry:
    """An experiment with its name and layer. The holdout is an entry too, with no layer."""

    name: str
    layer: str | None
    unit_type: str
    definition: Experiment

    @property
    def path(self) -> FieldPath:
        return ("holdout",) if self.layer is None else ("layers", self.layer, "experiments", self.name)


class Config(Model):
    dimensions: Annotated[tuple[Name, ...], Field(max_length=MAX_DIMENSIONS)] = ()
    exclude_units: Annotated[tuple[Unit, ...], Field(max_length=MAX_EXCLUDED_UNITS), OMITTED_IF_EMPTY] = ()
    retention: Annotated[Retention | None, OMITTED_IF_EMPTY] = None
    metrics: dict[Name, Metric] = Field(default_factory=BUILT_IN.copy)
    holdout: Holdout | None = None
    layers: Annotated[dict[Name, Layer], Field(max_length=MAX_LAYERS)] = Field(default_factory=dict)

    @field_validator("metrics")
    @classmethod
    def _with_built_in(cls, metrics: dict[str, Metric]) -> dict[str, Metric]:
        return BUILT_IN | metrics

    @property
    def retention_ms(self) -> int | None:
        """How long events are kept. None means for ever."""
        return None if self.retention is None else duration_ms(self.retention)

    def entries(self) -> Iterator[Entry]:
        """The holdout, then every experiment in file order."""
        if self.holdout:
            yield Entry(self.holdout.name, None, self.holdout.unit_type, self.holdout.as_experiment())
        for layer_name, layer in self.layers.items():
            for name, experiment in layer.experiments.items():
                yield Entry(name, layer_name, layer.unit_type, experiment)
