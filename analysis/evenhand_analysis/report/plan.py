"""The analysis plan: all that a report needs to know of an experiment's design."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from evenhand.config.fields import duration_ms
from evenhand.config.metrics import Guardrail, Metric
from evenhand.config.model import Goal, Kind
from evenhand_analysis.aggregates.measures import BanditSpec
from evenhand_analysis.aggregates.summary import ArmSummary, Population
from evenhand_analysis.report.model import Role
from evenhand_analysis.stats.samples import Arms
from evenhand_analysis.stats.sequential import ALPHA, BALANCE_ALPHA, Boundary


@dataclass(frozen=True)
class Limit:
    """A guardrail's margin, and its share of the error rates."""

    margin: float
    higher_is_better: bool
    halt_only: bool = False
    treatments: int = 1
    guardrails: float = 1
    """How many tests share an arm's false halt rate."""

    @property
    def tolerated_lift(self) -> float:
        return -self.margin if self.higher_is_better else self.margin

    @property
    def log_margin(self) -> float:
        return abs(math.log1p(self.tolerated_lift)) if self.tolerated_lift > -1 else math.inf

    @property
    def boundary(self) -> Boundary:
        """Every guardrail must pass, so α is not divided among them."""
        return Boundary(ALPHA / self.treatments, self.log_margin if self.log_margin < math.inf else None)


@dataclass(frozen=True)
class MetricPlan:
    """How one metric is tested. It has a limit if it is a guardrail, which the primary may be too."""

    metric: Metric
    role: Role
    boundary: Boundary
    cuped: bool
    limit: Limit | None = None


@dataclass(frozen=True)
class AnalysisPlan:
    name: str
    unit_type: str
    shares: dict[str, float]
    """Each arm's expected share of the units, the control first."""
    metrics: dict[str, Metric]
    primary: str
    guardrails: dict[str, Guardrail]
    mde: float | None
    hypothesis: str
    kind: Kind = "ab"
    goal: Goal = "improve"
    """With `no_harm`, `primary` is only the guardrail that the report leads with."""
    trigger: str | None = None
    credited_event: str = "click"
    warmup: str | None = None
    min_duration_ms: int = 0
    max_duration_ms: int | None = None
    started_ms: int = 0
    running: bool = False
    holdout: bool = False
    history_is_treated: bool = False
    """Whether the arms were treated differently before the start, which rules out CUPED."""
    pending: frozenset[str] = frozenset()
    """The metrics that are still being computed. No check reads their sums."""
    bandit: BanditSpec | None = None
    control_is_default: bool = False
    """Whether the control serves what the layer would serve anyway, so that it can do no harm."""

    @cached_property
    def places(self) -> dict[str, int]:
        """Each arm's index in a bandit's sums."""
        return {arm: sorted(self.shares).index(arm) for arm in self.shares}

    @property
    def control(self) -> str:
        return next(iter(self.shares))

    @property
    def treatments(self) -> int:
        return len(self.shares) - 1

    @property
    def balance_alpha(self) -> float:
        return BALANCE_ALPHA / self.treatments

    @property
    def warmup_ms(self) -> int:
        return duration_ms(self.warmup or "0s")

    @property
    def decision_metrics(self) -> dict[str, Metric]:
        names = (self.primary, *self.guardrails)
        return {name: self.metrics[name] for name in names if name not in self.pending}

    def must_win(self, name: str) -> bool:
        return name == self.primary and self.goal == "improve"

    def arms_in(self, population: Population) -> Arms:
        return {name: population.arms.get(name) or ArmSummary() for name in self.shares}

    def for_metric(self, name: str) -> MetricPlan:
        metric = self.metrics[name]
        plan = MetricPlan(metric, "exploratory", Boundary(), cuped=not self.history_is_treated)
        if guardrail := self.guardrails.get(name):
            # With a trigger, each guardrail is tested on all exposed units and on the triggered ones.
            tests = len(self.guardrails) * (2 if self.trigger else 1)
            limit = Limit(
                guardrail.margin, metric.higher_is_better, guardrail.halt_only, self.treatments, tests
            )
            plan = replace(plan, role="guardrail", boundary=limit.boundary, limit=limit)
        if self.must_win(name):
            return replace(plan, role="primary", boundary=primary_boundary(self.mde, self.treatments))
        return plan


def primary_boundary(mde: float | None, treatments: int) -> Boundary:
    return Boundary(ALPHA / treatments, mde and math.log1p(mde))
