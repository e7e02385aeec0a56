"""`evenhand offline compare`: paired comparisons of two runs, or of two arms' scores in a table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_analysis.offline.judges import pool_judges
from evenhand_analysis.offline.model import PairedReport
from evenhand_analysis.offline.paired import TIE, Pairs
from evenhand_analysis.offline.paired_report import paired_report
from evenhand_analysis.offline.ranking_metrics import Metric
from evenhand_service.offline import LARGEST, Progress, silent, trec, verdicts
from evenhand_service.offline.entries import RUN
from evenhand_service.offline.run_pairs import RunPairs
from evenhand_service.offline.score import Scorer
from evenhand_service.offline.score_table import ScoreTable
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files
from evenhand_service.tables.source import normalised_name

MAX_METRICS = 100


def compare_runs(
    qrels: trec.Data,
    control: trec.Data,
    treatment: trec.Data,
    metrics: Sequence[str] = ("ndcg@10",),
    *,
    trusted: trec.Data | None = None,
    unjudged: str = "unknown",
    relevance_level: float = 1,
    skip_missing: bool = False,
    min_effect: float | None = None,
    mechanism: str | None = None,
    seed: int = 0,
    progress: Progress = silent,
    **options: Unpack[ReadOptions],
) -> PairedReport:
    """Compare two runs topic by topic, each scored as by `score.score_run`.

    `trusted` holds human labels for a random sample of the topics, and corrects a model's `qrels`. A verdict
    that unjudged documents could overturn is withheld, unless `unjudged` is "irrelevant". `min_effect` is
    the smallest gain worth having, and sizes the sample. `mechanism` says why the change should have helped,
    and a null result quotes it.
    """
    _check(min_effect, seed)
    if unjudged not in ("unknown", "irrelevant"):
        raise InvalidInput(f"--unjudged is {show(unjudged)}. Give unknown or irrelevant.")
    named = {name: Metric.named(name, relevance_level) for name in metrics}
    scorers = [
        Scorer(each, relevance_level, options, progress) for each in (qrels, trusted) if each is not None
    ]
    runs = [trec.read_entries(run, RUN, options, progress)[0] for run in (control, treatment)]
    progress("Scoring", None)
    given, *others = (RunPairs(scorer, runs, skip_missing, unjudged == "irrelevant") for scorer in scorers)
    deciding, model = (others[0], given) if others else (given, None)
    pairs = {name: _require_a_pair(name, deciding.pairs(metric, model)) for name, metric in named.items()}
    notes = given.scorer.notes(*given.arms)
    if model and (labels := deciding.scorer.labels):
        notes.append(labels.summary(deciding.scorer.qrels.name))
    report = partial(paired_report, min_effect=min_effect, mechanism=mechanism, seed=seed, notes=notes)
    return report(pairs, labels=given.scorer.labels, progress=partial(progress, "Resampling"))


def compare_scores(
    files: Files,
    control: str | Sequence[str] = (),
    treatment: str | Sequence[str] = (),
    *,
    winner: str | None = None,
    unit: str | None = None,
    dimension: str | None = None,
    judge: str | None = None,
    input_id: str | None = None,
    pre_treatment: Mapping[str, str] | None = None,
    fired: tuple[str, str] | None = None,
    min_effect: float | None = None,
    mechanism: str | None = None,
    seed: int = 0,
    progress: Progress = silent,
    **options: Unpack[ReadOptions],
) -> PairedReport:
    """Compare the scores in the columns `control` and `treatment`. An empty score drops its pair.

    Several dimensions are several such columns, matched in order, or rows labelled by `dimension`. With a
    `judge` column, `input_id` tells which rows judge the same input. `unit` names the column of units,
    if a unit can have several inputs. `pre_treatment` keeps the rows with these values: you declare that
    neither arm could have changed them. `fired` names the control's and the treatment's column of 1 or 0.
    For `min_effect` and `mechanism`, see `compare_runs`.

    A table of pairwise verdicts has a `winner` column instead, whose values `control` and `treatment` name.
    If all three are called just that, none need be given.
    """
    _check(min_effect, seed)
    controls, treatments = ([arm] if isinstance(arm, str) else arm for arm in (control, treatment))
    winner = winner or verdicts.winner_column(files, [*controls, *treatments], options)
    scores = {"wins": verdicts.SHARES} if winner else _score_columns(controls, treatments)
    selection = pre_treatment or {}
    score_columns = [] if winner else [column for pair in scores.values() for column in pair]
    numbers = [*score_columns, *(fired or ())]
    if judge and not input_id:
        raise InvalidInput("--judge needs --input, the column that tells which rows judge the same input.")
    results = {normalised_name(name) for name in (*numbers, *([winner, *verdicts.ORDERS] if winner else ()))}
    if outcomes := [name for name in selection if normalised_name(name) in results]:
        raise InvalidInput(
            f"{outcomes[0]} is an outcome of an arm, and selecting on it biases the comparison."
            " Select on a column that was fixed before either arm ran."
        )
    labels = [name for name in (unit, dimension, judge, input_id) if name]
    optional = {*score_columns, *selection} - {*labels, *(fired or ())}
    read = files, numbers, [*labels, *selection], optional, progress, options
    table = verdicts.VerdictTable(winner, controls, treatments, *read) if winner else ScoreTable(*read)
    for columns in scores.values():
        table.reject_total(columns)
    inputs = _Inputs(table, unit, judge, input_id)
    inputs.check(dimension, fired or ())

    kept, notes = np.ones(table.rows, dtype=bool), list(table.notes)
    for column, value in selection.items():
        kept &= table.equal(column, value)
        notes.append(f"Only rows whose {column} is {value} count, as that was declared pre-treatment.")
    if selection:
        notes.append(f"That keeps {kept.sum():,} of {table.rows:,} rows.")
    metrics = {}
    for value, rows in _dimensions(table, dimension, kept).items():
        for name, columns in scores.items():
            title = name if not dimension else value if len(scores) == 1 else f"{value}: {name}"
            metrics[title] = inputs.pairs(title, columns, rows)
    firing = inputs.firing(fired, kept) if fired else None
    report = partial(paired_report, min_effect=min_effect, mechanism=mechanism, seed=seed, notes=notes)
    return report(metrics, fired=firing, progress=partial(progress, "Resampling"))


@dataclass(frozen=True)
class _Inputs:
    table: ScoreTable
    unit: str | None
    judge: str | None
    input_id: str | None

    def check(self, dimension: str | None, fired: Sequence[str]) -> None:
        table = self.table
        for name in fired:
            table.reject(~np.isin(table.numbers[name], (0, 1)), name, "Give 1 or 0, or TRUE or FALSE.")
        if not self.input_id:
            if dimension and fired:
                raise InvalidInput(
                    "Firing rates with --dimension need --input, so that an input counts once."
                )
            return
        duplicates = table.duplicates([name for name in (self.input_id, self.judge, dimension) if name])
        advice = "An earlier row scores it too. Remove one, or tell them apart by --judge or --dimension."
        table.reject(duplicates, self.input_id, advice)
        inputs = table.codes(self.input_id)
        first = np.unique(inputs, return_index=True)[1][inputs]
        constants = {name: table.numbers[name] for name in fired}
        for name, values in (constants | ({self.unit: table.codes(self.unit)} if self.unit else {})).items():
            table.reject(
                values != values[first], name, "An earlier row of this input differs. Give it one value."
            )

    def pairs(self, name: str, columns: tuple[str, str], rows: Flags) -> Pairs:
        pairs = _require_a_pair(name, self._rows(columns, rows))
        if not (self.judge and self.input_id):
            return pairs
        inputs, judges = (self.table.codes(column)[rows] for column in (self.input_id, self.judge))
        return pool_judges(pairs, inputs, judges, self.table.names(self.judge))

    def firing(self, columns: tuple[str, str], rows: Flags) -> Pairs:
        chosen = np.flatnonzero(rows)
        if self.input_id:
            chosen = chosen[np.unique(self.table.codes(self.input_id)[chosen], return_index=True)[1]]
        return self._rows(columns, chosen)

    def _rows(self, columns: tuple[str, str], rows: Flags | Ints) -> Pairs:
        control, treatment = (self.table.numbers[column][rows] for column in columns)
        return Pairs(control, treatment, self.table.codes(self.unit)[rows] if self.unit else None)


def _dimensions(table: ScoreTable, dimension: str | None, kept: Flags) -> dict[str, Flags]:
    if not kept.any():
        raise InvalidInput("No row meets every --pre-treatment condition. Give fewer.")
    if not dimension:
        return {"": kept}
    codes, names = table.codes(dimension), table.names(dimension)
    if len(names) > MAX_METRICS:
        raise InvalidInput(
            f"{dimension} has {len(names):,} values, and --dimension takes {MAX_METRICS} at most."
        )
    return {names[code]: kept & (codes == code) for code in np.unique(codes[kept])}


def _score_columns(controls: Sequence[str], treatments: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Names each pair of columns by the words that they share: old_fluency and new_fluency are `fluency`."""
    if not controls or len(controls) != len(treatments):
        raise InvalidInput(
            "Give a --control column and a --treatment column for each dimension, or --winner for verdicts."
        )
    pairs = list(zip(controls, treatments, strict=True))
    names = []
    for control, treatment in pairs:
        if normalised_name(control) == normalised_name(treatment):
            raise InvalidInput(f"--control and --treatment are both {show(control)}. Give two columns.")
        ours, theirs = (re.split(r"[\s_.-]+", column) for column in (control, treatment))
        names.append("_".join(word for word in ours if word in theirs))
    if len(pairs) == 1:
        names = [names[0] or "score"]
    elif not all(names) or len(set(names)) < len(names):
        names = [f"{treatment} - {control}" for control, treatment in pairs]
    return dict(zip(names, pairs, strict=True))


def _check(min_effect: float | None, seed: int) -> None:
    if min_effect is not None and not TIE <= min_effect <= LARGEST:
        raise InvalidInput(f"--min-effect is {min_effect}. Give a gain from {TIE:g} to {LARGEST:g}.")
    if seed < 0:
        raise InvalidInput(f"--seed is {seed}. Give 0 or more.")


def _require_a_pair(name: str, pairs: Pairs) -> Pairs:
    if np.isnan(pairs.control + pairs.treatment).all():
        raise InvalidInput(f"No input has a score in both arms for {name}, so nothing can be paired.")
    return pairs
