"""The report of a paired comparison: its verdict, and the sentences that explain each result."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from evenhand_analysis import formatting
from evenhand_analysis.offline.bootstrap import DRAWS
from evenhand_analysis.offline.intervals import bounds, change, signed
from evenhand_analysis.offline.label_remarks import NEEDED, label_remarks
from evenhand_analysis.offline.model import Firing, Labels, Null, PairedFigures, PairedReport, PairedResult
from evenhand_analysis.offline.paired import MIN_NON_TIES, Pairs, compare_pairs
from evenhand_analysis.offline.trusted import MIN_DIFFERING, MIN_TRUSTED
from evenhand_analysis.stats.sequential import ALPHA, POWER

_DOUBTS = {
    "empty_scores": "empty scores could overturn it",
    "unjudged": "unjudged documents could overturn it",
    "trusted_topics": "the trusted topics do not look like a random sample",
    "click_labels": "the error of the click labels could explain it",
}


def paired_report(
    metrics: Mapping[str, Pairs],
    *,
    fired: Pairs | None = None,
    min_effect: float | None = None,
    mechanism: str | None = None,
    seed: int = 0,
    notes: Sequence[str] = (),
    labels: Labels | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> PairedReport:
    """Compares the arms on each metric, and calls `progress` with the share of the work that is done.

    `fired` is 1 or 0 for each input and arm. `mechanism` says why the change should have helped.
    """
    total, done = sum(len(pairs.control) for pairs in metrics.values()), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done / total)

    results = {}
    for name, pairs in metrics.items():
        figures = compare_pairs(pairs, min_effect, seed, advance)
        results[name] = PairedResult(
            **dict(figures),
            summary=_estimate(figures),
            null=_null(figures, min_effect, mechanism) if figures.outcome == "unclear" else None,
            agreement=pairs.judging.agreement if pairs.judging else None,
            remarks=[*_remarks(figures, min_effect, judged=bool(pairs.judging)), *label_remarks(figures)],
        )
    better, worse = ([name for name, r in results.items() if r.outcome == way] for way in ("better", "worse"))
    source = f"{DRAWS:,} bootstrap draws with seed {seed}"
    if any(result.trusted for result in results.values()):
        source = "prediction-powered inference, which needs the trusted topics to be a random sample"
    method = [f"Intervals are 95%, from {source}. Higher scores are better."]
    if len(results) > 1:
        method.append(f"They are not corrected for looking at {len(results)} metrics.")
    summary = _verdict(better, worse, sum(not result.withheld for result in results.values()))
    for doubt, reason in _DOUBTS.items():
        if withheld := [name for name, result in results.items() if result.withheld_for == doubt]:
            summary += f" The verdict on {formatting.listed(withheld)} is withheld, as {reason}."
    return PairedReport(
        summary=summary,
        outcome="mixed" if better and worse else "better" if better else "worse" if worse else "unclear",
        metrics=results,
        firing=_firing(compare_pairs(fired, seed=seed)) if fired else None,
        min_effect=min_effect,
        draws=DRAWS,
        seed=seed,
        labels=labels,
        notes=[*notes, *method],
    )


def _verdict(better: Sequence[str], worse: Sequence[str], metrics: int) -> str:
    if not better and not worse:
        return "This does not show an improvement. Nor does it show that nothing got worse."
    found = [
        f"{way} on {formatting.listed(names)}"
        for way, names in (("better", better), ("worse", worse))
        if names
    ]
    rest = metrics - len(better) - len(worse)
    unclear = f" No difference is shown on {formatting.count(rest, 'other metric')}." if rest else ""
    return f"The treatment is {', and '.join(found)}.{unclear}"


def _estimate(figures: PairedFigures) -> str:
    pairs = formatting.count(figures.pairs, "pair")
    if figures.units < figures.pairs:
        pairs += f" from {formatting.count(figures.units, 'unit')}"
    if figures.trusted:
        pairs = f"{figures.trusted.topics:,} topics, {figures.pairs:,} of them trusted"
        if not figures.interval:
            return f"The difference is {signed(figures.difference)} over {pairs}, too few for an interval."
    if figures.interval:
        estimate = f"The difference is {change(figures.difference, figures.interval)} over {pairs}."
        if figures.p_value >= ALPHA and not figures.interval[0] <= 0 <= figures.interval[1]:
            estimate += f" The sign-flip test does not confirm it: p = {figures.p_value:.3g}."
        return estimate
    return (
        f"Of {pairs}, fewer than {MIN_NON_TIES}{' units' if figures.units < figures.pairs else ''} differ, "
        f"too few for an interval. The difference is {signed(figures.difference)}, "
        f"and the exact sign-flip test gives p = {figures.p_value:.3g}."
    )


def _ties(figures: PairedFigures) -> str:
    return (
        f"The tie rate{' of the trusted topics' if figures.trusted else ''} is {figures.tie_rate:.0%}: "
        f"{figures.wins:,} won, {figures.losses:,} lost and {figures.ties:,} tied."
    )


def _null(figures: PairedFigures, min_effect: float | None, mechanism: str | None) -> Null:
    return Null(
        estimate=_estimate(figures),
        ties=_ties(figures),
        needed=_needed(figures, min_effect),
        mechanism=mechanism or "None was stated. Say with --mechanism why the change should have helped.",
    )


def _needed(figures: PairedFigures, min_effect: float | None) -> str:
    if figures.withheld_for in NEEDED:
        return NEEDED[figures.withheld_for]
    if figures.withheld:
        return (
            "The empty scores. One arm has more of them, and the difference would not stand if they were the "
            "least favourable scores in the data. Fill them in, with the lowest score where an arm failed."
        )
    if figures.trusted and not figures.interval:
        return f"At least {MIN_TRUSTED} trusted topics, with the runs differing on {MIN_DIFFERING} of them."
    if not figures.interval:
        return f"At least {MIN_NON_TIES} that differ, before a sample can be sized."
    if figures.needed_pairs is None or figures.needed_for is None:
        return "Unknown, with no difference to size for. Give the smallest that matters as --min-effect."
    counted = "trusted topics, without the model," if figures.trusted else "pairs"
    needed = (
        f"About {float(f'{figures.needed_pairs:.2g}'):,.0f} {counted} to find {signed(figures.needed_for)} "
        f"with {POWER:.0%} power."
    )
    if min_effect is None:
        return (
            f"{needed} That is only illustrative, as it sizes for the observed difference: give --min-effect."
        )
    if figures.interval[1] < min_effect:
        return f"{needed} The interval already rules that gain out, so more pairs are not the answer."
    return f"{needed} The interval does not rule that gain out."


def _remarks(figures: PairedFigures, min_effect: float | None, judged: bool) -> Iterator[str]:
    if figures.outcome != "unclear":
        yield _ties(figures)
    if figures.interval and min_effect and figures.outcome == "better" and figures.interval[0] < min_effect:
        how = "is" if figures.interval[1] < min_effect else "may be"
        yield f"The gain {how} smaller than the {signed(min_effect)} that is worth having."
    if figures.pairing_gain is not None:
        yield (
            f"Unpaired, the interval would be {bounds(figures.unpaired_interval)}: "
            f"pairing is worth {formatting.number(round(figures.pairing_gain, 2))} times the sample."
        )
    control, treatment = figures.dropped["control"], figures.dropped["treatment"]
    if control or treatment:
        dropped = formatting.count(control, "judgement" if judged else "input")
        remark = f"Dropped for want of a score: {dropped} in the control and {treatment:,} in the treatment."
        if judged:
            remark += " The rest are weighted so that each judge keeps its share."
        if figures.dropped_unevenly:
            remark += " The arms differ in this, which can bias the result."
            if figures.outcome != "unclear":
                remark += " The verdict stands even if they were the least favourable scores in the data."
        yield remark


def _firing(figures: PairedFigures) -> Firing:
    evidence = (
        change(figures.difference, figures.interval)
        if figures.interval
        else f"{signed(figures.difference)} (sign-flip test p = {figures.p_value:.3g})"
    )
    finding = "No difference in rate is shown." if figures.outcome == "unclear" else "The rates differ."
    return Firing(
        **figures.model_dump(
            include={"control", "treatment", "difference", "interval", "p_value", "sign_p_value"}
        ),
        summary=f"The control fired on {formatting.percent(figures.control)} of inputs and the treatment on "
        f"{formatting.percent(figures.treatment)}, a difference of {evidence}. {finding} "
        "Even equal rates do not make it safe to keep only the inputs where both fired.",
    )
