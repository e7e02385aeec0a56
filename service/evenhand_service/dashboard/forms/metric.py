"""The metric form, and a metric's definition in words."""

from collections.abc import Callable
from functools import partial
from typing import Any

from evenhand.config.metrics import MAX_CUTOFF, MAX_STEPS, Metric, Side
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand.versions import lifecycle
from evenhand.versions.model import Version
from evenhand_service.dashboard.forms import rules, values
from evenhand_service.dashboard.forms.fields import Fields, Reader

KINDS = {
    "any": "Share of units with an event (conversion)",
    "ratio": "One total divided by another (such as clicks per view)",
    "count": "Events per unit",
    "sum": "Sum of values per unit (such as revenue)",
    "mean": "Mean value of an event (such as order value)",
    "quantile": "Percentile of values (such as latency)",
    "funnel": "Share of units that complete a funnel",
    "distinct": "Different items per unit",
    "rank": "Ranking quality, from the positions clicked",
    "coverage": "Different items across a whole arm (coverage)",
}
LABELS = {
    "name": "Name",
    "kind": "What it measures",
    "events": "Event types",
    "ratio": "Ratio",
    "funnel": "Funnel",
    "within": "Time allowed",
    "quantile": "Percentile",
    "rank": "Score",
    "cutoff": "Positions counted",
    "field": "Field",
    "where": "Filter",
    "better": "Better when",
    "cap": "Cap",
    "window": "Window",
    "grace": "Grace period",
}
RANKS = {"mrr": "Reciprocal rank of the first click (MRR)", "ndcg": "nDCG", "precision": "Precision"}
AGGREGATES = {"count": "Number of events", "sum": "Sum of their values"}
DIRECTIONS = {"higher": "Higher", "lower": "Lower", "": "Not stated, so it cannot be a guardrail"}
SIDES = ("Numerator", "Denominator")
BLANK_ROWS = {"funnel": {"aggregate": "count"}, "where": rules.BLANK_ROW}
GROUPS = tuple(name for name in LABELS if name != "name")

_DEFAULTS = {"quantile": "95", "rank": "mrr", "field": "item"} | {
    f"{group}.{index}.aggregate": "count" for group in ("ratio", "funnel") for index in (0, 1)
}
BLANK = Fields(_DEFAULTS | {"kind": "any", "better": "higher"})
_SHOWN_KEYS = {*KINDS, "of", "within", "where", "better", "cap", "window", "grace"}


def to_fields(metric: Metric) -> Fields:
    kind, (rank, _, cutoff) = metric.kind, (metric.rank or "mrr").partition("@")
    typed = _DEFAULTS | {
        "kind": kind,
        "events": _types_text(metric.sum or metric.count or metric.any or metric.mean or metric.of),
        "within": values.duration_text(metric.within),
        "quantile": values.percent_text(metric.quantile or 0.95),
        "rank": rank,
        "cutoff": cutoff,
        "field": metric.distinct or metric.coverage or "item",
        "better": metric.better or "",
        "cap": values.number_text(metric.cap) if metric.cap else "",
        "window.from": values.duration_text(metric.window.start) if metric.window else "",
        "window.to": values.duration_text(metric.window.to) if metric.window else "",
        "grace": values.duration_text(metric.grace),
    }
    for index, side in enumerate(_sides(metric)):
        row = f"{kind}.{index}"
        typed[f"{row}.aggregate"] = "sum" if side.sum else "count"
        typed[f"{row}.events"] = _types_text(side.sum or side.count)
        typed |= rules.to_fields(f"{row}.where", side.where)
    return Fields(typed | rules.to_fields("where", metric.where))


def save(current: Version, name: str | None, fields: Fields, *, author: str, now_ms: int) -> Version:
    """Defines a new metric if `name` is None, and otherwise edits that one."""
    reader, old = Reader(fields), current.config.metrics.get(name or "")
    if name is None:
        name = reader.required("name", LABELS["name"], values.read_name) or ""
        if name in current.config.metrics:
            reader.refuse("name", LABELS["name"], f"{show(name)} is taken. Choose another, or edit that one.")
    definition = _read(reader)
    reader.finish()
    if old:
        changed, dumped = fields.differing(to_fields(old), GROUPS), old.model_dump()
        if not changed:
            return current
        # A filter that is only written differently would be another definition, with other stored sums.
        kept = {"where", "ratio", "funnel"} & set(definition) & set(dumped) - set(changed)
        definition |= {key: dumped[key] for key in kept | set(dumped) - _SHOWN_KEYS}
    return lifecycle.define_metric(current, name, definition, author=author, now_ms=now_ms)


def described(metric: Metric) -> str:
    events = _types_text(metric.sum or metric.count or metric.any or metric.mean or metric.of, " or ")
    sides = list(map(_side_text, _sides(metric)))
    what = {
        "any": f"The share of units with any {events} event",
        "ratio": f"The {' divided by the '.join(sides)}",
        "count": f"The number of {events} events per unit",
        "sum": f"The sum of {events} values per unit",
        "mean": f"The mean value of {events} events",
        "quantile": f"Percentile {values.percent_text(metric.quantile or 0)} of {events} values",
        "funnel": f"The share of units with {', then '.join(s.removeprefix('number of ') for s in sides)}",
        "distinct": f"The number of different {metric.distinct} values in {events} events, per unit",
        "rank": f"The {metric.rank} of {events} events, per list shown",
        "coverage": f"The number of different {metric.coverage} values in a whole arm's {events} events",
    }[metric.kind]
    time, window = values.duration_text, metric.window
    clauses = [
        what,
        metric.within and f"within {time(metric.within)}",
        metric.where and f"where {rules.described(metric.where)}",
        metric.cap and f"capped at {values.number_text(metric.cap)} for each unit",
        window and f"from {time(window.start)} to {time(window.to)} after a unit joins",
        metric.grace and f"counted until {time(metric.grace)} after the end",
    ]
    direction = f" {metric.better.capitalize()} is better." if metric.better else ""
    return f"{', '.join(str(each) for each in clauses if each)}.{direction}"


def _sides(metric: Metric) -> list[Side]:
    sides = metric.ratio or metric.funnel or ()
    return [side if isinstance(side, Side) else Side(count=side) for side in sides]


def _side_text(side: Side) -> str:
    events = _types_text(side.sum or side.count, " or ")
    total = f"sum of {events} values" if side.sum else f"number of {events} events"
    return f"{total} (where {rules.described(side.where)})" if side.where else total


def _types_text(types: str | tuple[str, ...] | None, between: str = ", ") -> str:
    return types if isinstance(types, str) else between.join(types or ())


def _read_types(text: str) -> str | list[str]:
    names = [values.read_name(name) for name in values.read_list(text)]
    return names[0] if len(names) == 1 else names


def _read_percentile(text: str) -> float:
    if not 0 < (share := values.read_percent(text)) < 1:
        raise InvalidInput("use a number above 0 and below 100, such as 95.")
    return share


def _read_side(reader: Reader, row: str, label: str) -> Any:
    types = reader.required(f"{row}.events", f"{label}, event types", _read_types)
    where, sums = rules.read(reader, f"{row}.where", label), reader.fields[f"{row}.aggregate"] == "sum"
    return {"sum" if sums else "count": types, "where": where or None} if sums or where else types


def _read(reader: Reader) -> dict[str, Any]:
    """Only the fields of the chosen kind, since the others are hidden."""
    fields, kind = reader.fields, reader.fields["kind"]

    def optional(name: str, read: Callable[[str], Any]) -> Any:
        return reader.optional(name, LABELS[name.partition(".")[0]], read)

    def required(name: str, read: Callable[[str], Any]) -> Any:
        return reader.required(name, LABELS[name], read)

    metric: dict[str, Any] = {}
    if kind == "ratio":
        metric[kind] = [_read_side(reader, f"ratio.{index}", label) for index, label in enumerate(SIDES)]
    elif kind == "funnel":
        if not 2 <= len(steps := fields.rows(kind)) <= MAX_STEPS:
            reader.refuse(kind, LABELS[kind], f"give it 2 to {MAX_STEPS} steps.")
        metric[kind] = [_read_side(reader, row, f"Step {n}") for n, row in enumerate(steps[:MAX_STEPS], 1)]
        metric["within"] = optional("within", values.read_duration)
    elif kind == "quantile":
        metric = {kind: required(kind, _read_percentile), "of": required("events", _read_types)}
    elif kind == "rank":
        read_cutoff = required if fields[kind] == "precision" else optional
        cutoff = read_cutoff("cutoff", partial(values.read_count, high=MAX_CUTOFF))
        metric = {
            kind: fields[kind] + (f"@{cutoff}" if cutoff else ""),
            "of": required("events", _read_types),
        }
    elif kind in ("distinct", "coverage"):
        metric = {kind: required("field", str), "of": required("events", _read_types)}
    elif kind in KINDS:
        metric[kind] = required("events", _read_types)
    else:
        reader.refuse("kind", LABELS["kind"], "choose one from the list.")
    metric["where"] = rules.read(reader, "where", LABELS["where"]) or None
    metric |= {"better": fields["better"] or None, "grace": optional("grace", values.read_duration)}
    if kind != "coverage":
        metric["cap"] = optional("cap", values.read_number)
        if fields.group("window"):
            start = optional("window.from", values.read_duration) or "0s"
            metric["window"] = {
                "from": start,
                "to": reader.required("window.to", "Window, to", values.read_duration),
            }
    return metric
