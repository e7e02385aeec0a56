"""How a config defines metrics and guardrails."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, model_validator
from typing_extensions import Self

from evenhand.config.fields import Duration, Model, Name, Number, duration_ms

DEFAULT_CAP = 1000.0

Kind = Literal["ratio", "sum", "count", "any", "quantile"]
_KINDS: tuple[Kind, ...] = ("ratio", "sum", "count", "any", "quantile")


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
    ratio: Annotated[tuple[Name, ...], Field(min_length=2, max_length=2)] | None = None
    sum: Name | None = None
    count: Name | None = None
    any: Name | None = None
    quantile: Annotated[Number, Field(gt=0, lt=1)] | None = None
    of: Name | None = None
    cap: Annotated[Number, Field(gt=0)] | None = None
    window: Window | None = None
    better: Literal["higher", "lower"] | None = None

    @property
    def kind(self) -> Kind:
        return self._kinds()[0]

    @property
    def events(self) -> tuple[str, ...]:
        """A ratio's numerator and denominator; otherwise the one event type that is read."""
        return self.ratio or tuple(filter(None, (self.sum, self.count, self.any, self.of)))

    @property
    def limit(self) -> float | None:
        """The metric's cap, or the default cap for its kind."""
        return self.cap or (DEFAULT_CAP if self.kind in ("ratio", "quantile") else None)

    @property
    def higher_is_better(self) -> bool:
        return self.better != "lower"

    @property
    def key(self) -> str:
        """Identifies the aggregates that the metric needs. Metrics with the same key share them."""
        window = f"{self.window.from_ms}-{self.window.to_ms}" if self.window else ""
        return f"{self.kind}:{'/'.join(self.events)}:{self.limit or ''}:{window}"

    def _kinds(self) -> list[Kind]:
        return [kind for kind in _KINDS if getattr(self, kind) is not None]

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if len(kinds := self._kinds()) != 1:
            given = " and ".join(kinds) or "no kind"
            raise ValueError(f"it gives {given}. Give exactly one of {', '.join(_KINDS)}.")
        if (self.quantile is None) != (self.of is None):
            raise ValueError("`quantile` and `of` go together, as in {quantile: 0.95, of: latency}.")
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
