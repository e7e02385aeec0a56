"""Words the evidence for an automatic halt for a reader who knows no statistics."""

import re

from pydantic import TypeAdapter

from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.report.model import Harm

_HARMS = TypeAdapter(list[Harm])
_QUALIFIER = re.compile(r"its margin of \S+%(.+)\.$")
"""How a guardrail's reason ends if its figures are not the report's own, as when they include outliers."""


def halt_reasons(phase: Phase) -> list[str]:
    """A sentence for each guardrail that halted the phase, or else the reason that a person gave."""
    assert phase.halt is not None
    if not phase.halt.evidence:
        return [phase.halt.reason or "No reason was given."]
    return [
        _sentence(harm, phase.final_metrics[harm.metric])
        for harm in _HARMS.validate_python(phase.halt.evidence)
    ]


def _sentence(harm: Harm, metric: Metric) -> str:
    control, treatment = harm.statistics.get("control"), harm.statistics.get("treatment")
    if not control or treatment is None or (treatment > control) == metric.higher_is_better:
        return harm.reason  # The harm has no relative size, or does not show in these figures.
    worse, limit = abs(treatment / control - 1), harm.statistics["margin"]
    qualifier = found[1] if (found := _QUALIFIER.search(harm.reason)) else ""
    return (
        f"{_name(harm.metric, metric)} was {formatting.percent(worse)} worse in {harm.arm}{qualifier}: "
        f"{_value(treatment, metric)}, against {_value(control, metric)} in the control. "
        f"The limit is {formatting.percent(limit)}."
    )


def _name(name: str, metric: Metric) -> str:
    if metric.quantile is not None and metric.events == ("latency",):
        return f"The time that {metric.quantile * 100:g}% of requests stay under ({name})"
    if metric.any:
        return f"The share of units with any {metric.terms[0].label} ({name})"
    return name


def _value(value: float, metric: Metric) -> str:
    if metric.is_share:
        return formatting.percent(value)
    number = formatting.number(value)
    if metric.valued_events == ["latency"]:
        return f"{number} ms"
    if metric.kind == "ratio":
        return f"{number} {metric.terms[0].label} per {metric.terms[1].label}"
    return f"{number} per unit" if metric.kind in ("count", "sum", "distinct") else number
