"""What the analysis of every kind of experiment provides."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.model import (
    BanditResult,
    BreakdownResult,
    Check,
    Figures,
    Interaction,
    InterleavingResult,
    MetricResult,
    TrendResult,
)
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import ONE_SUMMARY, Sources
from evenhand_analysis.stats.samples import Arms


class Analysis(NamedTuple):
    population: str
    arms: Arms
    shares: dict[str, float]
    results: dict[str, MetricResult]
    balance_checks: dict[str, Check]
    """These compare the arms, and so mean nothing on incomplete data."""
    other_checks: dict[str, Check]
    triggered: Arms | None = None
    interleaving: InterleavingResult | None = None
    trend: TrendResult | None = None
    interactions: Sequence[Interaction] = ()
    bandit: BanditResult | None = None


class Strategy(Protocol):
    primary: str | None = None
    """The kind's own primary metric, if it does not use the config's."""
    caveats: tuple[str, ...] = ()
    """Sentences that go with every report and every verdict to ship."""

    def analyze(
        self,
        plan: AnalysisPlan,
        summary: Summary,
        alarms: dict[str, Check],
        elapsed_ms: int,
        sources: Sources = ONE_SUMMARY,
    ) -> Analysis:
        """`alarms` are the checks that failed at an earlier look."""

    def breakdown(self, plan: AnalysisPlan, summary: Summary, name: str, by: By) -> BreakdownResult: ...

    def needs_refresh(self, plan: AnalysisPlan) -> bool:
        """Whether the verdict reads the sums that are refreshed less often than the counts."""

    def effect(self, lift: float) -> float:
        """A lift on the scale that is tested."""

    def variance(self, figures: Figures) -> float | None:
        """An estimate's variance on that scale."""
