"""How a config defines metrics and guardrails."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictStr,
    TypeAdapter,
    model_validator,
)
from typing_extensions import Self

from evenhand.config.fields import (
    OMITTED_IF_EMPTY,
    Duration,
    Key,
    Model,
    Name,
    Number,
    canonical,
    duration_ms,
)
from evenhand.config.targeting import Comparison, Rule
from evenhand.formatting import show

DEFAULT_CAP = 1000.0
MAX_EVENT_TYPES = 20
MAX_STEPS = 8
MAX_FILTER_BYTES = 4096
MAX_CONDITIONS = 40
"""Each takes milliseconds to plan in every query, however few the events."""
MAX_CUTOFF = 100
MAX_GRACE = "365d"

Kind = Literal["ratio", "sum", "count", "any", "mean", "quantile", "rank", "distinct", "funnel", "coverage"]
_KINDS: tuple[Kind, ...] = (
    "ratio", "sum", "count", "any", "mean", "quantile", "rank", "distinct", "funnel", "coverage"
)  # fmt: skip
_WITH_OF = {"quantile": "0.95", "rank": "mrr", "distinct": "item", "coverage": "item"}
_RANK = re.compile(r"(mrr|ndcg|precision)(?:@([1-9][0-9]{0,2}))?")
_NAME = TypeAdapter[str](Name)
_NAMES = TypeAdapter[tuple[str, ...]](
    Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_EVENT_TYPES)]
)


def _types(value: object) -> object:
    """Chooses the form from the value's type, so that an error describes only that form."""
    return (_NAMES if isinstance(value, list | tuple) else _NAME).validate_python(value)


def _rules_text(where: dict[str, Rule]) -> str:
    return canonical(_RULES.dump_python(where, exclude_none=True)).decode()


def _filter(where: dict[str, Rule]) -> dict[str, Rule]:
    if (size := len(_rules_text(where).encode())) > MAX_FILTER_BYTES:
        raise ValueError(f"the rules come to {size:,} bytes; the limit is {MAX_FILTER_BYTES:,}.")
    return where


def _rank(text: str) -> str:
    match = _RANK.fullmatch(text)
    if not match or int(match[2] or 1) > MAX_CUTOFF or (match[1] == "precision" and not match[2]):
        raise ValueError(
            f"{show(text)} is not a ranking metric. Use mrr, mrr@K, ndcg, ndcg@K or precision@K, "
            f"with K from 1 to {MAX_CUTOFF}."
        )
    return text


def _grace(duration: str) -> str:
    if duration_ms(duration) > duration_ms(MAX_GRACE):
        raise ValueError(f"{duration} is too long. Use at most {MAX_GRACE}.")
    return duration


_RULES = TypeAdapter[dict[str, Rule]](dict[Key, Rule])
Types = Annotated[Name | tuple[Name, ...], BeforeValidator(_types)]
Where = Annotated[dict[Key, Rule], AfterValidator(_filter)]


class Term(NamedTuple):
    """What a metric gathers from a unit's events: its numerator, its denominator or a step of its funnel."""

    types: tuple[str, ...]
    aggregate: Literal["count", "sum", "distinct", "rank", "unranked", "funnel"] = "count"
    """`unranked` counts the events that a ranking metric cannot use."""
    filters: tuple[str, ...] = ()
    """Each `where`, as canonical JSON."""
    argument: str = ""
    """The field whose distinct values are counted, or the ranking metric."""
    steps: tuple["Term", ...] = ()
    within_ms: int | None = None

    @property
    def rules(self) -> list[dict[str, Rule]]:
        return [_RULES.validate_json(each) for each in self.filters]

    @property
    def label(self) -> str:
        """For sentences."""
        return (" then " if self.steps else " or ").join([each.label for each in self.steps] or self.types)

    @property
    def key(self) -> str:
        if self.steps:
            return f"{'>'.join(each.key for each in self.steps)} within {self.within_ms or 'any time'}"
        return "+".join(self.types) + (f"({self.argument})" if self.argument else "") + "".join(self.filters)


def _term(types: str | tuple[str, ...] | None, *filters: dict[str, Rule] | None) -> Term:
    names = (types,) if isinstance(types, str) else tuple(sorted(set(types or ())))
    return Term(names, filters=tuple(sorted({_rules_text(each) for each in filters if each})))


class Side(Model):
    """A side of a ratio or a step of a funnel, written in full."""

    sum: Types | None = None
    count: Types | None = None
    where: Where | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if (self.sum is None) == (self.count is None):
            raise ValueError("give either `sum` or `count`, as in {sum: dwell} or {count: click}.")
        return self


def _side(value: object) -> object:
    return Side.model_validate(value) if isinstance(value, dict | Side) else _types(value)


AnySide = Annotated[Side | Name | tuple[Name, ...], BeforeValidator(_side)]


class Window(Model):
    """A time window, measured from each unit's own first exposure."""

    start: Duration = Field("0s", alias="from")
    to: Duration

    @property
    def from_ms(self) -> int:
        return duration_ms(self.start)

    @property
    def to_ms(self) -> int:
        return duration_ms(self.to)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.to_ms <= self.from_ms:
            raise ValueError(f"from {self.start} to {self.to} is empty. Make `to` later than `from`.")
        return self


class Metric(Model):
    ratio: Annotated[tuple[AnySide, ...], Field(min_length=2, max_length=2)] | None = None
    sum: Types | None = None
    count: Types | None = None
    any: Types | None = None
    mean: Annotated[Types | None, OMITTED_IF_EMPTY] = None
    quantile: Annotated[Number, Field(gt=0, lt=1)] | None = None
    rank: Annotated[Annotated[StrictStr, AfterValidator(_rank)] | None, OMITTED_IF_EMPTY] = None
    distinct: Annotated[Key | None, OMITTED_IF_EMPTY] = None
    coverage: Annotated[Key | None, OMITTED_IF_EMPTY] = None
    funnel: Annotated[
        Annotated[tuple[AnySide, ...], Field(min_length=2, max_length=MAX_STEPS)] | None, OMITTED_IF_EMPTY
    ] = None
    within: Annotated[Duration | None, OMITTED_IF_EMPTY] = None
    of: Types | None = None
    where: Annotated[Where | None, OMITTED_IF_EMPTY] = None
    cap: Annotated[Number, Field(gt=0)] | None = None
    window: Window | None = None
    grace: Annotated[Annotated[Duration, AfterValidator(_grace)] | None, OMITTED_IF_EMPTY] = None
    better: Literal["higher", "lower"] | None = None

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def kind(self) -> Kind:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def terms(self) -> tuple[Term, ...]:
        """The numerator, and the denominator unless that is the unit itself."""
        if self.ratio:
            return tuple(map(self._side, self.ratio))
        if self.funnel:
            steps = tuple(map(self._side, self.funnel))
            types = tuple(sorted({name for step in steps for name in step.types}))
            return (Term(types, "funnel", steps=steps, within_ms=duration_ms(self.within or "0s") or None),)
        own = _term(self.sum or self.count or self.any or self.mean or self.of, self.where)
        if self.mean:
            return own._replace(aggregate="sum"), own
        if self.rank:
            return own._replace(aggregate="rank", argument=self.rank), _term("exposure", self.where)
        if field := self.distinct or self.coverage:
            return (own._replace(aggregate="distinct", argument=field),)
        return (own._replace(aggregate="sum") if self.sum else own,)

    @property
    def events(self) -> tuple[str, ...]:
        """The event types that it reads, the numerator's first."""
        return tuple(name for term in self.terms for name in term.types)

    @property
    def valued_events(self) -> list[str]:
        """Those whose `value` it reads."""
        return [
            name for term in self.terms if self.quantile or term.aggregate == "sum" for name in term.types
        ]

    @property
    def is_ratio(self) -> bool:
        return bool(self.ratio or self.mean or self.rank)

    @property
    def is_share(self) -> bool:
        """Whether each unit's value is 0 or 1."""
        return bool(self.any or self.funnel)

    @property
    def is_per_request(self) -> bool:
        """Whether one request's events give it a value, so that a bandit can measure it."""
        return self.kind in ("ratio", "mean", "sum", "count", "any", "quantile") and not self.window

    @property
    def sums_values(self) -> bool:
        """Whether the numerator has the scale of the events' values, rather than that of a count."""
        return self.terms[0].aggregate == "sum"

    @property
    def limit(self) -> float | None:
        """The metric's cap, or the default cap for its kind. A ratio's default cap is on a count."""
        counts = self.is_ratio and any(term.aggregate == "count" for term in self.terms)
        return self.cap or (DEFAULT_CAP if counts or self.quantile else None)

    @property
    def grace_ms(self) -> int:
        return duration_ms(self.grace) if self.grace else 0

    @property
    def higher_is_better(self) -> bool:
        return self.better != "lower"

    @property
    def key(self) -> str:
        """Identifies the aggregates that the metric needs. Metrics with the same key share them.

        Stored results hold it, so it must not change.
        """
        window = f"{self.window.from_ms}-{self.window.to_ms}" if self.window else ""
        terms = (("sum " if self.ratio and term.aggregate == "sum" else "") + term.key for term in self.terms)
        grace = f":grace {self.grace_ms}" if self.grace_ms else ""
        return f"{self.kind}:{'/'.join(terms)}:{self.limit or ''}:{window}{grace}"

    def _side(self, side: Side | str | tuple[str, ...]) -> Term:
        if not isinstance(side, Side):
            return _term(side, self.where)
        term = _term(side.sum or side.count, self.where, side.where)
        return term._replace(aggregate="sum") if side.sum else term

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if len(kinds := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            given = " and ".join(kinds) or "no kind"
            raise ValueError(f"it gives {given}. Give exactly one of {', '.join(_KINDS)}.")
        if (self.kind in _WITH_OF) != (self.of is not None):
            kind = self.kind if self.kind in _WITH_OF else "quantile"
            example = f"{{{kind}: {_WITH_OF[kind]}, of: {'latency' if kind == 'quantile' else 'click'}}}"
            raise ValueError(f"`{kind}` and `of` go together, as in {example}.")
        if self.within and not (self.funnel and duration_ms(self.within)):
            raise ValueError("`within` is the time allowed for a funnel, as in {funnel: [a, b], within: 1d}.")
        if any(isinstance(step, Side) and step.sum for step in self.funnel or ()):
            raise ValueError(
                "a funnel's step is an event. Write {count: TYPE, where: ...} in place of `sum`."
            )
        if self.coverage and (self.cap or self.window):
            raise ValueError("coverage is measured for a whole arm, so it takes no `cap` or `window`.")
        return self

    @model_validator(mode="after")
    def _has_few_conditions(self) -> Self:
        sides = self.ratio or self.funnel or [None]
        filters = [self.where] * len(sides) + [side.where for side in sides if isinstance(side, Side)]
        count = sum(
            sum(operand is not None for _, operand in rule) if isinstance(rule, Comparison) else 1
            for where in filters
            for rule in (where or {}).values()
        )
        if count > MAX_CONDITIONS:
            raise ValueError(
                f"its filters come to {count:,} conditions, over all its sides or steps; the limit is "
                f"{MAX_CONDITIONS}. A list of values counts as one."
            )
        return self


class Guardrail(Model):
    """The relative harm that is tolerated. A bare number is short for `{margin: number}`."""

    margin: Annotated[Number, Field(ge=0, le=1000)]
    halt_only: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"margin": value}


BUILT_IN = {
    "ctr": Metric(ratio=("click", "exposure"), better="higher"),
    "latency_p95": Metric(quantile=0.95, of="latency", better="lower"),
}
