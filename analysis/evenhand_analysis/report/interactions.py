"""Interactions: a lift that depends on the units' arm in a concurrent experiment."""

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Interactions
from evenhand_analysis.report import segments
from evenhand_analysis.report.health_checks import check
from evenhand_analysis.report.model import Check, Interaction, Lift
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.sequential import ALPHA


def interactions_of(plan: AnalysisPlan, sums: Interactions) -> list[Interaction]:
    """Every pair that has enough units in common to be tested."""
    if plan.metrics[plan.primary].quantile:
        return []
    # Each of the concurrent experiments tests each of the others, and all those tests share α.
    alpha, found = ALPHA / (max(1, len(sums) * (len(sums) + 1)) * plan.treatments), []
    for key, breakdown in sorted(sums.items()):
        other, _, phase = key.rpartition(":")
        by = By("experiment", other)
        results = segments.segment_results(plan, plan.primary, breakdown, by)
        for arm, test in segments.heterogeneity(plan, plan.primary, breakdown, by, results, alpha).items():
            lifts = {value: Lift.of(results[value].comparisons[arm]) for value in sorted(test.segments)}
            listed = formatting.listed(f"{each.summary} in its {value}" for value, each in lifts.items())
            verb = "depends" if test.differs else "shows no clear dependence"
            summary = f"The effect of {arm} on {plan.primary} {verb} on {other}: it is {listed}."
            found.append(
                Interaction(
                    experiment=other, phase=int(phase), arm=arm, lifts=lifts, test=test, summary=summary
                )
            )
    return found


def interaction_check(tested: list[Interaction]) -> Check:
    found = [each for each in tested if each.test.differs]
    others = formatting.count(len({each.experiment for each in tested}), "concurrent experiment")
    options = formatting.listed(
        dict.fromkeys(f"`--by experiment:{each.experiment}`" for each in found or tested)
    )
    return check(
        "Interactions",
        "warn" if found else "pass",
        " ".join(each.summary for each in found) or f"None was found with the {others} tested.",
        "The overall lift averages over the other experiment's arms, so decide the two together. "
        f"See {options}.",
    )
