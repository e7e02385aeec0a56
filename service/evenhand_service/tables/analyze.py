"""`analyze`: the report on an experiment whose data is in a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Unpack

import numpy as np

from evenhand.config.metrics import Guardrail
from evenhand.errors import InvalidInput
from evenhand.formatting import show, suggest
from evenhand.protocol.messages import MAX_VALUE
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import ONE, D
from evenhand_analysis.report.from_table import Quotient, Sums, Units, table_report
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.sizing.sample_size import MAX_MDE
from evenhand_service.tables.clusters import ClusterSearch
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Batch, Data, Table
from evenhand_service.tables.source import normalised_name
from evenhand_service.tables.units import ROWS, CellNumbers, by_unit


def analyze(
    data: Data,
    *,
    arm: str,
    control: str,
    metrics: Sequence[str],
    unit: str | None = None,
    independent_rows: bool = False,
    covariate: str | None = None,
    weights: Mapping[str, float] | None = None,
    mde: float | None = None,
    lower_is_better: Collection[str] = (),
    guardrails: Mapping[str, float] | None = None,
    by: str | None = None,
    hypothesis: str = "",
    **options: Unpack[ReadOptions],
) -> Report:
    """Compare each arm with the control. Raises `InvalidInput`, a `ValueError`, for what it cannot use.

    Args:
        data: A file, a glob or a list of them; or an Arrow table or a data frame.
        arm: The column that names each row's arm.
        control: The control's name in that column.
        metrics: Each `COL`, its mean over rows, or `NUM/DEN`, a ratio of sums. The first is the primary.
        unit: The column of what was randomised, where a unit may have several rows. `COL/UNIT` is then
            the total for each unit.
        independent_rows: Each row was randomised by itself. Without this or `unit`, a table is refused if
            another column looks like the unit.
        covariate: `COL` or `NUM/DEN` from before the experiment, for CUPED. Empty means no history.
        weights: Every arm's intended weight. Equal by default.
        mde: The relative effect that the experiment was planned for.
        lower_is_better: The metrics that should fall.
        guardrails: Metrics with the lift that is tolerated: 0.1 allows a rise of 10%, -0.02 a fall of 2%.
        by: A column to break the results down by.
        hypothesis: Quoted beside a flat result.
        options: How the files are written: `encoding`, `delimiter`, `decimal` and `sheet`.
    """
    guardrails = guardrails or {}
    names = list(dict.fromkeys([*([metrics] if isinstance(metrics, str) else metrics), *guardrails]))
    _check(names, weights or {}, mde, lower_is_better, guardrails)
    if unit and independent_rows:
        raise InvalidInput("--unit and --independent-rows contradict each other. Give one.")
    texts, labels = [unit] if unit else [], [arm, by] if by else [arm]
    spelled = [*names, covariate or arm]
    table = Table(
        data, [*texts, *labels, *spelled, *(part for name in spelled for part in name.split("/"))], options
    )
    sums = Sums(
        {name: _over_units(_quotient(name, table), unit) for name in names},
        _quotient(covariate, table) if covariate else None,
    )
    summed, earlier = _columns(sums.metrics.values()), _columns(filter(None, [sums.covariate]))
    if both := {*map(normalised_name, summed)} & {*map(normalised_name, earlier)}:
        raise InvalidInput(f"{both.pop()} is in a metric. A covariate must be from before the experiment.")

    numbers = [name for name in (*summed, *earlier) if name != ROWS]
    optional = {*earlier, by or ""} - {arm, unit, *summed}
    unused = [
        name for name in table.columns if normalised_name(name) not in map(normalised_name, [arm, *summed])
    ]
    search = ClusterSearch(table, arm, [] if unit or independent_rows else unused)
    read = table.batches(
        numbers=numbers, texts=texts, labels=labels, unchecked=search.columns, may_be_empty=optional
    )
    batches = _range_checked(read, sums)
    cells = CellNumbers(arm, by)
    found = by_unit(batches, cells, unit, summed, earlier) if unit else _by_row(batches, cells, search)
    for units in found:
        sums.add(units)

    falling = {*lower_is_better, *(name for name in guardrails if guardrails[name] > 0)}
    plan = AnalysisPlan(
        name=table.name,
        unit_type=unit or "row",
        shares=_shares(cells.arms.names, arm, control, weights),
        metrics={name: sums.metric(name, name in falling) for name in names},
        primary=names[0],
        guardrails={name: Guardrail(margin=abs(lift)) for name, lift in guardrails.items()},
        mde=mde,
        hypothesis=hypothesis,
    )
    return table_report(plan, sums, cells.names(), by, _population(sums, unit))


def _by_row(batches: Iterable[Batch], cells: CellNumbers, search: ClusterSearch) -> Iterator[Units]:
    for batch in batches:
        cell = cells.of(batch)
        search.add(batch, cell)
        yield Units(cell, batch.numbers)
    search.reject_clusters()


def _check(
    names: list[str],
    weights: Mapping[str, float],
    mde: float | None,
    lower_is_better: Collection[str],
    guardrails: Mapping[str, float],
) -> None:
    if not names:
        raise InvalidInput("Give a metric: a column, or NUM/DEN.")
    if mde is not None and not 1e-6 <= mde <= MAX_MDE:
        raise InvalidInput(f"The mde is {mde}. Give a relative effect above zero, such as 0.05 for 5%.")
    for name, weight in weights.items():
        if not 1e-6 <= weight <= 1e9:
            raise InvalidInput(f"The weight of {show(name)} is {weight}. Give a number above zero.")
    for name in lower_is_better:
        if name not in names:
            raise InvalidInput(f"{show(name)} is not among the metrics. {suggest(name, names)}")
    for name, lift in guardrails.items():
        if not (-1 < lift <= MAX_MDE and lift) or (lift < 0 and name in lower_is_better):
            raise InvalidInput(
                f"The guardrail {name} tolerates {lift}. Where lower is better give a rise, such as 0.1; "
                "where higher is better give a fall, such as -0.02."
            )


def _quotient(text: str, table: Table) -> Quotient:
    numerator, _, denominator = map(str.strip, text.partition("/"))
    return Quotient(numerator, denominator) if denominator and not table.has(text) else Quotient(text)


def _over_units(metric: Quotient, unit: str | None) -> Quotient:
    """The same metric, once each unit's rows have been added up."""
    if unit is None:
        return metric
    if metric.denominator is None:
        return Quotient(metric.numerator, ROWS)
    return (
        Quotient(metric.numerator) if normalised_name(metric.denominator) == normalised_name(unit) else metric
    )


def _columns(quotients: Iterable[Quotient]) -> list[str]:
    names = (name for each in quotients for name in (each.numerator, each.denominator))
    return list(dict.fromkeys(name for name in names if name is not None))


def _range_checked(batches: Iterable[Batch], sums: Sums) -> Iterator[Batch]:
    denominators = {metric.denominator for metric in sums.metrics.values()}
    for batch in batches:
        for name, values in batch.numbers.items():
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            if max(-low, high) > MAX_VALUE:
                batch.reject(np.abs(values) > MAX_VALUE, name, f"Give a number within ±{MAX_VALUE:g}.")
            if name in denominators and low < 0:
                batch.reject(values < 0, name, "A denominator cannot be negative.")
        yield batch


def _shares(
    arms: list[str], column: str, control: str, given: Mapping[str, float] | None
) -> dict[str, float]:
    """Each arm's expected share of the units, the control first."""
    spellings: dict[str, str] = {}
    for name in arms:
        if (other := spellings.setdefault(name.strip().casefold(), name)) != name:
            raise InvalidInput(f"{column} holds both {show(other)} and {show(name)}. Spell each arm one way.")

    def spelling_of(name: object) -> str:
        if (found := spellings.get(str(name).strip().casefold())) is None:
            raise InvalidInput(f"No row has {show(name)} for {column}. {suggest(str(name), sorted(arms))}")
        return found

    ordered = list(dict.fromkeys([spelling_of(control), *sorted(arms)]))
    if len(arms) < 2:
        raise InvalidInput(f"Every row has {show(arms[0])} for {column}. A comparison needs another arm.")
    weights = (
        {spelling_of(name): weight for name, weight in given.items()} if given else dict.fromkeys(arms, 1.0)
    )
    if missing := [show(name) for name in ordered if name not in weights]:
        raise InvalidInput(
            f"There is no weight for {formatting.listed(missing)}. Give one for every arm, or none."
        )
    return {name: weights[name] / sum(weights[each] for each in ordered) for name in ordered}


def _population(sums: Sums, unit: str | None) -> str:
    units = sum(cell.units for cell in sums.cells.values())
    if unit is None:
        return f"Each of {formatting.count(units, 'row')} is taken for a separate unit."
    text = f"The rows of each {unit} are one unit, and there are {units:,}."
    for name, metric in sums.metrics.items():
        rows = sum(cell.moments[name].products[ONE, D] for cell in sums.cells.values())
        if metric.denominator == ROWS and rows > units:
            return f"{text} {name} is a mean over rows; {name}/{unit} would be each unit's total."
    return text
