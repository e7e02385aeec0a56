"""The sentences of a comparison of runs that concern its labels: unjudged documents and trusted topics."""

from collections.abc import Iterator

from evenhand_analysis import formatting
from evenhand_analysis.offline.intervals import bounds, change, signed
from evenhand_analysis.offline.model import Correction, PairedFigures

NEEDED = {
    "unjudged": "Labels for the unjudged documents, which `evenhand offline judge` can make. If the "
    "judgements list every relevant document, or a benchmark says so, give --unjudged irrelevant.",
    "trusted_topics": "Trusted topics that are chosen at random. The model's differences on these are unlike "
    "those on the rest, so they may not show its error there.",
    "click_labels": "A longer log, or an interleaving of the two rankers. The unshrunk grades do not confirm "
    "the difference.",
}


def label_remarks(figures: PairedFigures) -> Iterator[str]:
    if (judged := figures.judged) and min(judged.control, judged.treatment) < 1:
        remark = (
            f"Unjudged documents{' of the trusted topics' if figures.trusted else ''} count as irrelevant."
        )
        if judged.difference_range:
            low, high = map(signed, judged.difference_range)
            remark += f" With other grades, they could move the difference from {low} to {high}."
        yield remark
    if figures.unshrunk_interval:
        yield (
            "With the click labels unshrunk, and the error of their bias curve included, the interval is "
            f"{bounds(figures.unshrunk_interval)}."
        )
    if figures.trusted:
        yield from _trusted(figures.trusted)


def _trusted(found: Correction) -> Iterator[str]:
    yield (
        f"The model's labels alone give {signed(found.model_difference)}, and the trusted labels alone "
        f"{change(found.trusted_difference, found.trusted_interval)}."
    )
    agreement = found.agreement
    documents = formatting.count(agreement.documents, "document")
    if not agreement.documents:
        yield "No document has both a model's label and a trusted one, so their agreement is unknown."
    elif agreement.share is None:
        yield f"Of {documents} that both label, the model calls none relevant. Try a lower --relevance-level."
    else:
        kappa = "" if agreement.kappa is None else f", and Cohen's kappa is {agreement.kappa:.2f}"
        yield f"The two agree on relevance for {agreement.share:.0%} of {documents}{kappa}."
    correlations = {"for the grades": agreement.correlation, "for the topics' differences": found.correlation}
    if known := [f"{value:.2f} {name}" for name, value in correlations.items() if value is not None]:
        yield f"Their correlation is {formatting.listed(known)}."
    if found.weight:
        yield (
            f"The model makes {found.trusted_topics:,} trusted topics worth about "
            f"{found.effective_topics:,.0f}. That saved about "
            f"{formatting.count(found.saved_judgements, 'human judgement')}, beside the "
            f"{found.trusted_judgements:,} that were made."
        )
    elif found.trusted_interval:
        why = "every topic is trusted" if found.topics == found.trusted_topics else "it narrows nothing"
        yield f"The model is not used, as {why}. It saved no human judgements."
