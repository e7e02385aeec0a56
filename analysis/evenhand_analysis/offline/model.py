"""The models of the offline reports. They hold every verdict and sentence, so all renderings agree."""

from typing import Literal

from evenhand_analysis.report.model import Check, Interval, Part

Estimator = Literal["ips", "clipped", "snips", "dr"]
PairedOutcome = Literal["better", "worse", "unclear"]
LabelSource = Literal["model", "clicks"]
Doubt = Literal["empty_scores", "unjudged", "trusted_topics", "click_labels"]


class PolicyEstimate(Part):
    """The mean reward per row, and its `difference` from the logging policy's. Null if not estimable."""

    value: float | None = None
    se: float | None = None
    """By the delta method. The intervals are wider than it implies where one row could move the estimate."""
    interval: Interval | None = None
    difference: float | None = None
    difference_interval: Interval | None = None


class PolicyResult(Part):
    policy: str
    summary: str
    reliable: bool
    estimator: Estimator
    """The estimator that the summary uses."""
    estimates: dict[Estimator, PolicyEstimate]
    """`dr` is there only with a reward model."""
    ess: float
    mean_weight: float
    max_weight: float
    clipped_share: float
    unlogged_probability: float | None
    """The policy's probability on actions never logged in their context. Known with a cross-fitted model."""
    checks: dict[str, Check]


class PolicyReport(PolicyResult):
    """`policies` holds every target policy. The first one's fields are repeated at the top."""

    rows: int
    units: int
    clip: float
    logging: PolicyEstimate
    policies: dict[str, PolicyResult]
    notes: list[str]


class Labels(Part):
    """How judgements were made, as their file says."""

    source: LabelSource
    detail: str

    def summary(self, file: str) -> str:
        how = "model-labelled" if self.source == "model" else "from clicks"
        return f"The labels in {file} are {how}{': ' if self.detail else ''}{self.detail.rstrip('.')}."


class ScoreReport(Part):
    run: str
    scores: dict[str, float]
    per_topic: dict[str, dict[str, float]]
    """By topic, then by metric."""
    missing_topics: list[str]
    """Judged, but absent from the run."""
    unjudged_topics: list[str]
    """In the run, but not judged. They are never scored."""
    labels: Labels | None = None
    notes: list[str]


class Null(Part):
    """A result that is not significant: its estimate, ties, required sample size and stated mechanism."""

    estimate: str
    ties: str
    needed: str
    mechanism: str


class JudgeResult(Part):
    difference: float | None
    """Null for a judge who never scored both arms of an input."""
    wins: int
    losses: int
    ties: int
    dropped: dict[str, int]
    """The scores that this judge left empty, by arm."""


class Agreement(Part):
    """On whether an input is a win, a loss or a tie, over the inputs that several judges scored."""

    inputs: int
    share: float | None
    alpha: float | None
    """Krippendorff's, for nominal data: 1 is full agreement and 0 is chance."""
    summary: str
    judges: dict[str, JudgeResult]


class Judged(Part):
    """The share of each arm's documents that have a grade, among those that count for the metric."""

    metric: str
    """Such as judged@10."""
    control: float
    treatment: float
    difference_range: Interval | None
    """How far grades for the rest could move the difference. Null if they were declared irrelevant."""


class LabelAgreement(Part):
    """Between a model's labels and trusted ones, over the documents that have both."""

    documents: int
    share: float | None
    """On whether the grade reaches the relevance level. Null if none of the model's does."""
    kappa: float | None
    """Cohen's, on the same: 1 is full agreement and 0 is chance."""
    correlation: float | None
    """Pearson's, of the grades. It does not depend on their scales."""


class Correction(Part):
    """What prediction-powered inference made of a model's labels and trusted ones."""

    topics: int
    trusted_topics: int
    trusted_judgements: int
    model_difference: float
    trusted_difference: float
    trusted_interval: Interval | None
    """Student's, from the trusted labels alone."""
    weight: float
    """PPI++'s λ. At 0 the model is not used."""
    effective_topics: float
    """How many trusted topics alone would give as narrow an interval."""
    saved_judgements: int
    correlation: float | None
    """Of the model's and the trusted differences, over the trusted topics."""
    agreement: LabelAgreement
    representative: bool
    """The model's differences on the trusted topics look like a random sample of them all."""


class PairedFigures(Part):
    """Treatment minus control. With too few non-ties there are no intervals, and `p_value` decides alone."""

    outcome: PairedOutcome
    pairs: int
    units: int
    control: float
    treatment: float
    difference: float
    wins: int
    losses: int
    ties: int
    tie_rate: float
    p_value: float
    """Two-sided, from the sign-flip test of the mean difference. Where units repeat, it flips whole units."""
    sign_p_value: float
    """The exact sign test of units won against units lost. It ignores sizes, and does not set `outcome`."""
    dropped: dict[str, int]
    """The number of empty scores in each arm, counted by input, or by input and judge."""
    dropped_unevenly: bool
    """One arm has significantly more empty scores, in all or from one judge."""
    withheld: bool
    """The outcome is unclear only because of what `withheld_for` names."""
    withheld_for: Doubt | None = None
    judged: Judged | None = None
    trusted: Correction | None = None
    """With it, the means, `interval` and `p_value` are prediction-powered. Counts are of trusted topics."""
    interval: Interval | None = None
    unshrunk_interval: Interval | None = None
    """With click labels: of the gain in unshrunk grades, with the curve's error. A verdict must agree."""
    unpaired_interval: Interval | None = None
    sd: float | None = None
    pairing_gain: float | None = None
    """How many times more inputs an unpaired comparison would need."""
    needed_pairs: int | None = None
    needed_for: float | None = None
    illustrative: bool = False
    """`needed_pairs` is for the observed difference, because no smallest worthwhile effect was given."""


class PairedResult(PairedFigures):
    summary: str
    null: Null | None
    agreement: Agreement | None
    remarks: list[str]


class Firing(Part):
    """The share of inputs on which each arm fired."""

    control: float
    treatment: float
    difference: float
    interval: Interval | None
    p_value: float
    sign_p_value: float
    summary: str


class PairedReport(Part):
    summary: str
    outcome: Literal["better", "worse", "mixed", "unclear"]
    metrics: dict[str, PairedResult]
    firing: Firing | None
    min_effect: float | None
    draws: int
    seed: int
    labels: Labels | None = None
    notes: list[str]
