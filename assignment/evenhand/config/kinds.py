"""The kinds of experiment, one strategy each: how it is validated, how units enrol, and whether it ships.

`evenhand_analysis.report` has the matching strategies for analysing them.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, Protocol

from evenhand.bucketing import BUCKETS
from evenhand.config.model import Config, Entry, Experiment, Kind
from evenhand.errors import ErrorDetail, FieldPath
from evenhand.formatting import show, suggest

MIN_EVERY_MS = 1_000


class ExperimentKind(Protocol):
    uses_metrics: bool
    """Whether the config's metrics decide it."""
    start_summary: str
    """How a plan describes the start of a phase."""
    why_not_shippable: str | None
    draws_per_request: bool = False
    """Whether each request draws its own arm, so that a unit sees several."""

    def check(self, entry: Entry, config: Config) -> Iterator[ErrorDetail]: ...

    def rankers(self, experiment: Experiment) -> tuple[str, ...]:
        """The arms whose rankings a caller is to merge."""

    def assigned_arms(self, experiment: Experiment) -> tuple[str, ...]:
        """The arms that an assignment enrols units in."""

    def served(self, experiment: Experiment) -> list[tuple[Literal["assigned", "interleave"], str]]:
        """For each arm's buckets: the answer's reason, and the arm whose params it has."""

    def enrols(self, exposure: Mapping[str, object]) -> bool:
        """Whether an exposure event that names one of its arms enrols the unit."""


class AbTest(ExperimentKind):
    uses_metrics = True
    start_summary = "starts, with arms drawn afresh"
    why_not_shippable = None

    def rankers(self, experiment: Experiment) -> tuple[str, ...]:
        return ()

    def assigned_arms(self, experiment: Experiment) -> tuple[str, ...]:
        return tuple(arm.name for arm in experiment.arms)

    def served(self, experiment: Experiment) -> list[tuple[Literal["assigned", "interleave"], str]]:
        return [("assigned", arm.name) for arm in experiment.arms]

    def enrols(self, exposure: Mapping[str, object]) -> bool:
        return True

    def check(self, entry: Entry, config: Config) -> Iterator[ErrorDetail]:
        experiment = entry.definition
        named: list[tuple[FieldPath, str]] = [(("primary",), experiment.primary)]
        named += [(("metrics", index), name) for index, name in enumerate(experiment.metrics or ())]
        named += [(("guardrails", name), name) for name in experiment.guardrails]
        for path, name in named:
            if name not in config.metrics:
                yield ErrorDetail(
                    entry.path + path, f"{show(name)} is not a metric. {suggest(name, config.metrics)}"
                )
            elif config.metrics[name].coverage and path[0] != "metrics":
                yield ErrorDetail(
                    entry.path + path,
                    f"{show(name)} is measured for a whole arm, so it cannot decide. Use a per-unit metric, "
                    "such as {distinct: item, of: click}.",
                )
        if experiment.reward and not self.draws_per_request:
            message = "an A/B test credits no events. Remove `reward`, and choose a `primary` metric."
            yield ErrorDetail((*entry.path, "reward"), message)
        for name, guardrail in experiment.guardrails.items():
            path = (*entry.path, "guardrails", name)
            if (metric := config.metrics.get(name)) is None:
                continue
            if metric.better is None:
                yield ErrorDetail(
                    path,
                    f"a guardrail needs a direction. Add `better: higher` or `lower` to metrics.{name}.",
                )
            elif metric.higher_is_better and guardrail.margin >= 1:
                yield ErrorDetail(
                    path,
                    f"a margin of {guardrail.margin:g} tolerates losing all of {name}. "
                    "Write a share below 1, such as 0.05 for 5%.",
                )


class Interleaving(ExperimentKind):
    uses_metrics = False
    start_summary = "starts: callers run both rankers"
    why_not_shippable = "is an interleaving: it shows preference, not lift. Run an A/B test first."

    def rankers(self, experiment: Experiment) -> tuple[str, ...]:
        return tuple(arm.name for arm in experiment.arms)

    def assigned_arms(self, experiment: Experiment) -> tuple[str, ...]:
        return ()

    def served(self, experiment: Experiment) -> list[tuple[Literal["assigned", "interleave"], str]]:
        """A caller that does not interleave serves the control."""
        return [("interleave", experiment.arms[0].name)] * 2

    def enrols(self, exposure: Mapping[str, object]) -> bool:
        """Only a merged page does. Being told to merge does not."""
        return "pairs" in exposure

    def check(self, entry: Entry, config: Config) -> Iterator[ErrorDetail]:
        experiment = entry.definition
        if len(experiment.arms) != 2:
            message = (
                f"an interleaving compares two rankers, not {len(experiment.arms)}. Run one for each pair."
            )
            yield ErrorDetail((*entry.path, "arms"), message)
        elif experiment.arms[0].weight != experiment.arms[1].weight:
            message = "an interleaving gives every unit both rankers, in equal parts. Remove the weights."
            yield ErrorDetail((*entry.path, "arms"), message)
        for field in ("trigger", "primary", "metrics", "guardrails"):
            if (value := getattr(experiment, field)) and value != Experiment.model_fields[field].default:
                yield ErrorDetail(
                    (*entry.path, field),
                    "an interleaving gives every unit both rankers, so it can compare only the clicks on "
                    f"their items. Remove `{field}`, and keep it for the A/B test that follows.",
                )
        if experiment.reward == "exposure":
            message = (
                "an exposure is the list itself. Name the event that users send for an item, such as click."
            )
            yield ErrorDetail((*entry.path, "reward"), message)
        if experiment.mde is not None and experiment.mde >= 1:
            yield ErrorDetail(
                (*entry.path, "mde"),
                f"{experiment.mde:g} is not a preference. Write the lead to detect as a share of credited "
                "clicks, such as 0.04 for 52% against 48%.",
            )


class Bandit(AbTest):
    uses_metrics = False
    start_summary = "starts: each request draws an arm, evenly at first"
    draws_per_request = True

    def check(self, entry: Entry, config: Config) -> Iterator[ErrorDetail]:
        yield from super().check(entry, config)
        for path, message in self._problems(entry.definition, config):
            yield ErrorDetail(entry.path + path, message)

    def _problems(self, experiment: Experiment, config: Config) -> Iterator[tuple[FieldPath, str]]:
        if len({arm.weight for arm in experiment.arms}) > 1:
            yield ("arms",), "a bandit sets its own weights, and starts evenly. Remove the weights."
        for field, advice in _NOT_FOR_BANDITS.items():
            if getattr(experiment, field) != Experiment.model_fields[field].default:
                yield (field,), f"{advice} Remove `{field}`."
        if experiment.reward == "exposure":
            yield ("reward",), "an exposure is the draw itself. Name an event that follows it, such as click."
        if experiment.every_ms < MIN_EVERY_MS:
            yield ("every",), f"{experiment.every} is too often. Use at least 1s."
        if experiment.floor_buckets > (even := BUCKETS // len(experiment.arms)):
            yield (
                ("floor",),
                f"{len(experiment.arms)} arms cannot each keep {experiment.floor:g} of the requests. "
                f"Use at most {even / BUCKETS:g}.",
            )
        for name in experiment.guardrails:
            metric = config.metrics.get(name)
            if metric and not metric.coverage and not metric.is_per_request:
                yield (
                    ("guardrails", name),
                    f"{name} is measured over a unit's requests, and a bandit gives each its own arm. "
                    "Use a ratio, mean, sum, count, any or quantile, with no `window`.",
                )
        for index, name in enumerate(experiment.context):
            if name in experiment.context[:index]:
                yield ("context", index), f"{show(name)} is listed twice. Remove one."
            elif name not in config.dimensions:
                yield ("context", index), f"{show(name)} is not logged. Add it to `dimensions`."


_NOT_FOR_BANDITS = {
    "primary": "a bandit is decided by its `reward`.",
    "metrics": "a unit sees many of a bandit's arms, so only the reward and the guardrails are compared.",
    "trigger": "a bandit counts each request that draws an arm, so assign only where the arm matters.",
}

KINDS: dict[Kind, ExperimentKind] = {"ab": AbTest(), "interleaving": Interleaving(), "bandit": Bandit()}


def kind_of(experiment: Experiment) -> ExperimentKind:
    return KINDS[experiment.kind]
