"""Words the evidence for an automatic halt for a reader who knows no statistics."""

from pydantic import TypeAdapter

from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.report.model import Harm

_HARMS = TypeAdapter(list[Harm])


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
        return harm.reason  # The harm is in a sensitivity analysis, or has no relative size.
    worse, limit = abs(treatment / control - 1), harm.statistics["margin"]
    return (
        f"{_name(harm.metric, metric)} was {worse:.0%} worse in {harm.arm}: {_value(treatment, metric)}, "
        f"against {_value(control, metric)} in the control. The limit is {limit * 100:g}%."
    )


def _name(name: str, metric: Metric) -> str:
    if metric.quantile is not None and metric.events == ("latency",):
        return f"The time that {metric.quantile * 100:g}% of requests stay under ({name})"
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
