"""The analysis of an interleaving: which of two rankers users prefer, by a one-sample test over units."""

import math
from collections.abc import Sequence

from evenhand.errors import NotFound
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import D
from evenhand_analysis.aggregates.preference import Preference
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import ArmSummary, Summary
from evenhand_analysis.report import health_checks, model
from evenhand_analysis.report.comparisons import one_look
from evenhand_analysis.report.kinds.strategy import Analysis, Strategy
from evenhand_analysis.report.model import Check, Comparison, InterleavingResult, MetricResult, Outcome
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import ONE_SUMMARY, Sources
from evenhand_analysis.stats.difference_test import SCALE, Evidence, above_zero
from evenhand_analysis.stats.estimates import MIN_UNITS, Effect, Sample
from evenhand_analysis.stats.sequential import ALPHA, BALANCE_ALPHA, SRM_ALARM, Boundary, srm_evidence

PREFERENCE = "preference"
MAX_SHORT_GAP = 0.01
"""As a share of the pages."""


class Interleaving(Strategy):
    primary = PREFERENCE
    caveats = ("Preference is not lift: confirm a winner by an A/B test before you ship it.",)

    def analyze(
        self,
        plan: AnalysisPlan,
        summary: Summary,
        alarms: dict[str, Check],
        elapsed_ms: int,
        sources: Sources = ONE_SUMMARY,
    ) -> Analysis:
        # Every unit gets both rankers. The summary splits them by their first coin, which means nothing.
        everyone = sum(plan.arms_in(summary.exposed).values(), ArmSummary())
        result, metric = estimate_preference(summary.preference, list(plan.shares), plan.mde)
        lengths = list_lengths(result, summary.preference, everyone.exposures)
        capped = health_checks.capped_units({PREFERENCE: metric})
        credited = credited_clicks(result, everyone, plan.credited_event)
        return Analysis(
            population="The units that were served a merged list and clicked where the rankers differ.",
            arms={"interleaved": everyone},
            shares={"interleaved": 1},
            results={PREFERENCE: metric},
            balance_checks={"coin": coin_balance(result), "list_lengths": lengths},
            other_checks={"credited_clicks": credited, "capped_units": capped},
            interleaving=result,
        )

    def breakdown(self, plan: AnalysisPlan, summary: Summary, name: str, by: By) -> model.BreakdownResult:
        raise NotFound(f"{plan.name} is an interleaving, which has no breakdown. Leave out `by`.")

    def needs_refresh(self, plan: AnalysisPlan) -> bool:
        return True

    def effect(self, lift: float) -> float:
        return lift

    def variance(self, figures: model.Figures) -> float | None:
        return figures.se**2 if figures.se else None


def estimate_preference(
    preference: Preference, arms: Sequence[str], mde: float | None
) -> tuple[InterleavingResult, MetricResult]:
    """The result, and the same as a primary metric whose values are shares of credited clicks."""
    boundary, sample = Boundary(ALPHA, mde), Sample(preference.moments)
    comparison, (control, treatment) = _compare(sample, boundary), arms
    lost, won = preference.preferring
    tied = sample.units - won - lost
    result = InterleavingResult(
        preference=comparison.difference,
        se=comparison.se,
        interval=comparison.difference_interval,
        outcome=comparison.outcome,
        clicks=dict(zip(arms, preference.clicks, strict=True)),
        won=won,
        lost=lost,
        tied=tied,
        went_first=dict(zip(arms, preference.coins, strict=True)),
        empty_lists=dict(zip(arms, preference.empty_lists, strict=True)),
        short_lists=dict(zip(arms, preference.short_lists, strict=True)),
        summary=f"Of {formatting.count(sample.units, 'unit')} with credit, {treatment} won {won:,}, "
        f"lost {lost:,} and tied {tied:,}.",
    )
    shares = {control: (1 - sample.value) / 2, treatment: (1 + sample.value) / 2}
    metric = MetricResult(
        role="primary",
        better="higher",
        method=f"{treatment}'s share of credited clicks less {control}'s, with a {boundary.description}",
        alpha=boundary.alpha,
        values={arm: share if sample.has_value else None for arm, share in shares.items()},
        units=dict.fromkeys(arms, sample.units),
        capped_units=preference.moments.capped_units,
        comparisons={treatment: comparison},
    )
    return result, metric


def _compare(sample: Sample, boundary: Boundary) -> Comparison:
    if not sample.has_value:
        return Comparison(outcome="no_estimate", summary="no estimate", reason="No click has been credited.")
    se = math.sqrt(sample.variance)
    if not se or sample.units < sample.units_needed:
        # A unit's lead is at most its clicks, which bounds the variance with no appeal to normality. So a
        # bot, or users who all agree, widen the interval and do not block the verdict.
        se = max(se, math.sqrt(sample.products[D, D]) / sample.denominator)
    effect = Effect(sample.value, se)
    low, high = (min(max(end, -1.0), 1.0) for end in effect.interval(boundary.multiplier(se)))
    early = sample.units < MIN_UNITS
    outcome: Outcome = "too_early" if early else "better" if low > 0 else "worse" if high < 0 else "unclear"
    return Comparison(
        difference=effect.estimate,
        se=se,
        difference_interval=(low, high),
        fixed_horizon=one_look(effect),
        outcome=outcome,
        summary=formatting.with_interval(effect.estimate, (low, high)),
        reason=f"It takes {MIN_UNITS} units with a credited click to judge this." if early else None,
        progress=boundary.progress(se),
        detectable_lift=min(boundary.detectable(se), 1.0),
    )


def coin_balance(result: InterleavingResult) -> Check:
    tosses = result.went_first
    requests = sum(tosses.values())
    alarm = srm_evidence(list(tosses.values()), [0.5, 0.5]) >= SRM_ALARM
    return health_checks.check(
        "Coin",
        "fail" if alarm else "pass" if requests else "pending",
        f"{' / '.join(f'{count:,}' for count in tosses.values())} requests went first; expected half each.",
        "Going first wins clicks by position alone. Check that the caller logs every page, with the arm "
        "that the coin chose. Fix it, then raise `phase`.",
        tosses,
        dict.fromkeys(tosses, requests / 2),
    )


def list_lengths(result: InterleavingResult, preference: Preference, pages: int) -> Check:
    """Where one list runs out nothing is credited, so a ranker pays nothing for giving up."""
    (control, fewer), (treatment, more) = result.short_lists.items()
    found = Evidence()
    if pages and abs(more - fewer) > MAX_SHORT_GAP * pages:
        # The sum of the units' differences over the root of their squares is valid for any number of units.
        gap = Effect(abs(more - fewer) / pages, math.sqrt(preference.short_squares) / pages)
        found = above_zero(gap, SCALE, BALANCE_ALPHA)
    counts = [
        f"{result.short_lists[arm]:,} from {arm} ({result.empty_lists[arm]:,} empty)"
        for arm in (control, treatment)
    ]
    return health_checks.check(
        "List lengths",
        "fail" if found.decisive else "pending" if found.suspect or not pages else "pass",
        f"Short lists in {formatting.count(pages, 'page')}: {formatting.listed(counts)}.",
        "The other ranker fills the page, so the preference overrates the one that runs out. Fill its list "
        "as you would if it served alone, then raise `phase`.",
        result.short_lists,
        delays=[treatment] if found.suspect and more > fewer else [],
    )


def credited_clicks(result: InterleavingResult, everyone: ArmSummary, event: str) -> Check:
    credited = sum(result.clicks.values())
    sent = everyone.count(event)
    others = [name for name in everyone.events if name not in ("exposure", "latency", event)]
    instead = f" Its units sent {formatting.listed(sorted(others)[:5])}." if others and not sent else ""
    return health_checks.check(
        "Credited clicks",
        "pass" if credited else "warn" if everyone.units >= MIN_UNITS else "pending",
        f"{credited:,} credited, and {formatting.count(sent, event)} sent in all.{instead}",
        "A click needs the `request` and `item` that its list had. If it has them, the rankers agree on "
        "all that is clicked. To credit another event type, set the experiment's `reward`.",
        {"credited": credited, "clicks": sent},
    )
