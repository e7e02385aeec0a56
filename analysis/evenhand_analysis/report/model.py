"""The report's data model. Every decision and sentence is in it, so that all renderings agree."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from evenhand.config.model import Goal, Kind

Interval = tuple[float, float]
Status = Literal["pass", "warn", "fail", "pending"]
Decision = Literal["ship", "hold", "keep_running", "inconclusive"]
Outcome = Literal["better", "worse", "unclear", "too_early", "no_estimate"]
Standing = Literal["best", "contending", "behind", "too_early", "removed"]
Role = Literal["primary", "guardrail", "exploratory"]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FixedHorizon(Part):
    """A test of the difference that is valid for one look, planned in advance."""

    z: float
    p_value: float
    interval: Interval


class Figures(Part):
    """Treatment against control. `lift_interval` and `difference_interval` are safe to look at any time."""

    difference: float | None = None
    se: float | None = None
    difference_interval: Interval | None = None
    lift: float | None = None
    lift_interval: Interval | None = None
    fixed_horizon: FixedHorizon | None = None


class Cuped(Part):
    variance_removed: float
    unadjusted: Figures


class Overall(Part):
    """A triggered effect, diluted to all exposed units."""

    difference: float
    se: float
    difference_interval: Interval
    lift: float | None
    lift_interval: Interval | None


class Tail(Part):
    """The shares of observations above a threshold, where a quantile cannot tell the story."""

    threshold: float
    control: float
    treatment: float
    fixed_horizon: FixedHorizon | None


class GuardrailResult(Part):
    """`watching` is a halt-only guardrail with no sign of harm; `halt` is clear harm beyond the margin."""

    status: Literal["pass", "pending", "watching", "fail", "halt"]
    reason: str
    suspect: bool = False
    """Whether it looks beyond the margin, at 1% for a single look. That makes a ramp wait."""
    statistics: dict[str, float] = {}


class Change(Part):
    """A lift that is shown beside a metric's own."""

    name: str
    lift: float | None
    lift_interval: Interval | None
    summary: str


class Withheld(Part):
    """Why a significant result decides nothing. If it is `decisive`, more data will not help."""

    cause: Literal["denominator", "cap", "history", "outliers", "fading"]
    reason: str
    decisive: bool


class Comparison(Figures):
    outcome: Outcome
    summary: str
    """The estimate and its interval, in words."""
    adjustments: list[Literal["adjusted", "capped"]] = []
    """How the figures differ from the arms' values: by regression, or by an automatic cap."""
    reason: str | None = None
    """Why a statistic is null, or why the outcome is `too_early`."""
    progress: float | None = None
    """Precision as a share of what the plan needs; 1 completes it."""
    detectable_lift: float | None = None
    """The smallest effect that this much data finds with 80% power."""
    cuped: Cuped | None = None
    history_differs: bool = False
    """Whether the arms' history clearly differs, so that CUPED is not used."""
    numerator: Change | None = None
    denominator: Change | None = None
    """What each side of a ratio did per unit."""
    uncapped: Change | None = None
    """Where a unit is over the cap: the lift with no cap."""
    withheld: Withheld | None = None
    overall: Overall | None = None
    tail: Tail | None = None
    timeouts: Tail | None = None
    guardrail: GuardrailResult | None = None


class Breach(Part):
    """A bandit's control is beyond a margin, against most of the other arms."""

    arm: str
    guardrail: GuardrailResult


class MetricResult(Part):
    role: Role
    better: Literal["higher", "lower"]
    method: str
    alpha: float
    margin: float | None = None
    tolerated_lift: float | None = None
    """The margin with its sign: where a guardrail's line stands on an axis of lifts."""
    values: dict[str, float | None]
    units: dict[str, int]
    capped_units: int
    automatic_cap: float | None = None
    """Where it cuts a unit's sum. It applies to the comparisons, and not to `values`."""
    comparisons: dict[str, Comparison]
    breach: Breach | None = None
    """Only a bandit's guardrail can have one."""

    @property
    def judged(self) -> dict[str, GuardrailResult]:
        """A guardrail's result for each arm that has one."""
        found = {arm: each.guardrail for arm, each in self.comparisons.items() if each.guardrail}
        return found | ({self.breach.arm: self.breach.guardrail} if self.breach else {})


class InterleavingResult(Part):
    """Which of two rankers' items the same users clicked more."""

    preference: float | None
    """The treatment's credited clicks less the control's, as a share of both: from −1 to 1."""
    se: float | None
    interval: Interval | None
    """Safe to look at any time."""
    outcome: Outcome
    """The treatment's."""
    clicks: dict[str, int]
    """Credited to each ranker."""
    won: int
    lost: int
    tied: int
    """Of the units with a credited click: those with more for the treatment, with fewer, and with as many."""
    went_first: dict[str, int]
    """The coin's balance, in requests."""
    empty_lists: dict[str, int] = {}
    short_lists: dict[str, int] = {}
    """The pages for which each ranker gave nothing; and fewer items than the other, or nothing."""
    summary: str


class BanditArm(Part):
    standing: Standing
    decisions: int
    rewarded: int
    rate: float | None
    """The share of all requests that it would have earned a reward on. It is not `rewarded / decisions`."""
    interval: Interval | None
    """Safe to look at any time."""
    removed: datetime | None = None


class BanditContext(Part):
    decisions: int
    arms: dict[str, BanditArm]
    beaten_by: dict[str, str]
    """For each arm that is behind, the highest arm that is clearly ahead of it."""

    @property
    def leader(self) -> str | None:
        """The open arm with the highest rate, among those that have an interval."""
        rates = {name: arm.rate or 0 for name, arm in self.arms.items() if arm.interval and not arm.removed}
        return max(rates, key=rates.__getitem__, default=None)


class Gain(Part):
    """What the bandit earned beyond an even split among the arms that it could draw."""

    rate: float
    even_rate: float
    rewards: float
    interval: Interval
    summary: str


class WeightsPoint(Part):
    """The logged propensities in the period that began at `time`, over all contexts."""

    time: datetime
    decisions: int
    weights: dict[str, float]


class BanditResult(BanditContext):
    reward: str
    units: int
    """Each counted once, however many arms it saw."""
    gain: Gain | None
    weights: list[WeightsPoint]
    contexts: dict[str, BanditContext]
    """The largest ones, in order of size."""


class EventTotal(Part):
    count: int
    sum: float


class Latency(Part):
    count: int
    p50: float | None
    p95: float | None
    p99: float | None
    buckets: list[tuple[float, int]]
    """Each used bucket's upper bound and count."""
    overflow: int
    """Observations above the last bucket, at ten minutes."""
    reason: str | None = None


class ArmResult(Part):
    share: float
    units: int
    triggered_units: int | None = None
    exposures: int
    events: dict[str, EventTotal]
    latency: Latency


class Check(Part):
    title: str
    status: Status
    detail: str
    advice: str | None = None
    observed: dict[str, float] = {}
    expected: dict[str, float] = {}
    delays: list[str] = []
    """The arms that cannot ship until more data shows whether a difference is chance."""


class Flat(Part):
    """What a result without a winner does and does not show."""

    arm: str
    estimate: str
    sensitivity: str
    needed: str
    hypothesis: str
    target_lift: float | None = None
    needed_units: int | None = None
    needed_days: float | None = None


class Verdict(Part):
    decision: Decision
    reason: str
    arm: str | None = None
    """The arm to ship."""
    flat: Flat | None = None


class Harm(Part):
    """A guardrail's evidence for a halt."""

    metric: str
    arm: str
    reason: str
    statistics: dict[str, float]


class Lift(Part):
    """A comparison in brief."""

    lift: float | None
    lift_interval: Interval | None
    outcome: Outcome
    summary: str

    @classmethod
    def of(cls, comparison: Comparison) -> "Lift":
        if comparison.outcome == "too_early":
            return cls(lift=None, lift_interval=None, outcome="too_early", summary="too early to tell")
        return cls(**{name: getattr(comparison, name) for name in cls.model_fields})


class Heterogeneity(Part):
    """A test that an arm's lift is the same in several segments."""

    differs: bool
    """Safe to look at any time, as it is decided by the e-value."""
    segments: list[str]
    statistic: float
    freedom: int
    p_value: float
    """Wald's chi-squared test, which is valid for one look only."""
    log_e: float


class Interaction(Part):
    """An arm's lift on the primary metric, by the units' arm in a concurrent experiment."""

    experiment: str
    phase: int
    arm: str
    lifts: dict[str, Lift]
    test: Heterogeneity
    summary: str


class Day(Part):
    units: dict[str, int]
    """Those exposed by this date, or those for which this day has begun."""
    values: dict[str, float | None]
    comparisons: dict[str, Lift]


class Course(Part):
    """An arm's lift in its units' first `days`, and after. It is `fading` if that has become worse."""

    shape: Literal["fading", "growing", "unclear"]
    days: int
    earlier: Lift
    later: Lift
    summary: str


class TrendResult(Part):
    """The primary metric in event time."""

    as_of: datetime
    courses: dict[str, Course]
    """By arm. It is empty until units have events after their first day."""
    by_date: dict[str, Day]
    by_days_since_exposure: dict[str, Day]


class Segment(Part):
    label: str
    """The value, or a name for one that would show as nothing."""
    units: dict[str, int]
    metrics: dict[str, MetricResult]


class BreakdownResult(Part):
    dimension: str
    splits: Literal["units", "events"]
    summary: str
    """Whether the primary metric's effect differs among the segments, in words."""
    note: str
    heterogeneity: dict[str, dict[str, Heterogeneity]]
    """By metric and arm, where at least two segments can be judged."""
    segments: dict[str, Segment]
    as_of: datetime | None = None
    pending: list[str] = []
    """The metrics that are still being computed for it. The segments leave them out."""


class Point(Part):
    time: datetime
    units: dict[str, int]
    exposures: dict[str, int]
    primary: dict[str, Figures]


class VerdictChange(Part):
    """A change of verdict, with the primary metric and the guardrails as they then stood."""

    time: datetime
    decision: Decision
    reason: str
    units: dict[str, int]
    comparisons: dict[str, dict[str, Comparison]]


class ConfigChange(Part):
    time: datetime
    version: int
    author: str
    summary: str


class Timeline(Part):
    points: list[Point]
    decisions: list[VerdictChange]
    changes: list[ConfigChange]


class Halted(Part):
    author: str
    reason: str
    evidence: object = None


class RampPause(Part):
    author: str
    reason: str
    time: datetime


class RampProgress(Part):
    status: Literal["waiting", "ready", "paused", "finished", "ended"]
    """It is `ended` if its phase was halted or stopped without a ship."""
    shares: list[float]
    """Of the layer, at each step. The first is the traffic that it began with."""
    step: int
    """The one that it is in, counted from 1."""
    traffic: float
    since: datetime
    """When it reached that traffic."""
    next_traffic: float | None
    then: Literal["ship"] | None
    due: datetime | None
    """The earliest time of the next step, or of the ship."""
    waiting_for: list[str]
    """What holds that back, apart from the time and a pause."""
    pause: RampPause | None
    shipped: str | None
    """The arm."""
    summary: str = ""


class Report(Part):
    source: Literal["service", "table"] = "service"
    """A table has no times, layer or phase: the fields for those hold nothing of use."""
    experiment: str
    phase: int
    layer: str | None
    """None for the holdout."""
    unit_type: str
    status: Literal["running", "stopped", "halted"]
    description: str
    hypothesis: str
    started: datetime | None
    ended: datetime | None
    as_of: datetime | None
    quantiles_as_of: datetime | None
    exploratory_as_of: datetime | None = None
    """Of the oldest exploratory metric that was computed apart from the rest."""
    pending: list[str] = []
    """The metrics that are still being computed."""
    complete: bool
    """Whether the data is whole and fresh. Without that there is no verdict and no halt."""
    freshness: str
    control: str
    goal: Goal = "improve"
    primary: str
    """Where the goal is `no_harm`, this is the guardrail that charts and breakdowns show."""
    population: str
    """Which units the metrics describe."""
    verdict: Verdict
    ramp: RampProgress | None = None
    health: dict[str, Check]
    arms: dict[str, ArmResult]
    metrics: dict[str, MetricResult]
    interleaving: InterleavingResult | None = None
    """Where it is set, `arms` has one entry for all units, and the one metric is the preference."""
    bandit: BanditResult | None = None
    """Where it is set, the metrics are the reward's rate and the guardrails, each for one request."""
    halts: list[Harm]
    """The guardrails that show clear harm now."""
    halt: Halted | None
    """What ended the phase, if it was halted."""
    breakdown: BreakdownResult | None
    trend: TrendResult | None = None
    interactions: list[Interaction] = []
    """Each concurrent experiment that could be tested, for each arm."""
    timeline: Timeline
    notes: list[str]

    @property
    def units(self) -> int:
        return self.bandit.units if self.bandit else sum(arm.units for arm in self.arms.values())

    @property
    def kind(self) -> Kind:
        return "interleaving" if self.interleaving else "bandit" if self.bandit else "ab"

    def effect(self, figures: Figures | Lift) -> tuple[float | None, Interval | None]:
        """The estimate and interval to plot: the lift, or an interleaving's preference."""
        if self.interleaving and isinstance(figures, Figures):
            return figures.difference, figures.difference_interval
        return figures.lift, figures.lift_interval
