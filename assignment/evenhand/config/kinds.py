"""The kinds of experiment, one strategy each: how it is validated, how units enrol, and whether it ships.

`evenhand_analysis.report` has the matching strategies for analysing them.
"""

from collections.abc import Iterator
from typing import Protocol

from evenhand.config.model import Config, Entry, Experiment, Kind
from evenhand.errors import ErrorDetail, FieldPath
from evenhand.formatting import show, suggest


class ExperimentKind(Protocol):
    merges_rankings: bool
    """Whether a unit gets every arm's ranking, and enrols by a merged page. If not, it gets one arm."""
    uses_metrics: bool
    """Whether the config's metrics decide it."""
    start_summary: str
    """How a plan describes the start of a phase."""
    why_not_shippable: str | None

    def check(self, entry: Entry, config: Config) -> Iterator[ErrorDetail]: ...


class AbTest(ExperimentKind):
    merges_rankings = False
    uses_metrics = True
    start_summary = "starts, with arms drawn afresh"
    why_not_shippable = None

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
    merges_rankings = True
    uses_metrics = False
    start_summary = "starts: callers run both rankers"
    why_not_shippable = "is an interleaving: it shows preference, not lift. Run an A/B test first."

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
        if experiment.mde is not None and experiment.mde >= 1:
            yield ErrorDetail(
                (*entry.path, "mde"),
                f"{experiment.mde:g} is not a preference. Write the lead to detect as a share of credited "
                "clicks, such as 0.04 for 52% against 48%.",
            )


KINDS: dict[Kind, ExperimentKind] = {"ab": AbTest(), "interleaving": Interleaving()}


def kind_of(experiment: Experiment) -> ExperimentKind:
    return KINDS[experiment.kind]
