"""`analyze`: the report on an experiment whose data is in a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Unpack

from evenhand.config.metrics import Guardrail
from evenhand.errors import InvalidInput
from evenhand.formatting import show, suggest
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import ONE, D
from evenhand_analysis.report.from_table import table_report
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.table_sums import ROWS, Quotient, Sums
from evenhand_analysis.sizing.sample_size import MAX_MDE
from evenhand_analysis.stats.estimates import MIN_UNITS
from evenhand_service.tables.cells import label_key
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Data, Table
from evenhand_service.tables.source import normalised_name
from evenhand_service.tables.summing import Layout, summed
from evenhand_service.tables.workbooks import SeveralSheets

_ONE_EACH = "If each is one arm, leave out --arm."


def analyze(
    data: Data,
    *,
    arm: str | None = None,
    control: str,
    metrics: Sequence[str],
    unit: str | None = None,
    independent_rows: bool = False,
    totals: str | None = None,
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
        arm: The column that names each row's arm. Without it, each file or sheet is an arm, under its name.
        control: The control's name in that column.
        metrics: Each `COL`, its mean over rows, or `NUM/DEN`, a ratio of sums. The first is the primary.
            A metric leaves out the rows that have no value for it.
        unit: The column of what was randomised, where a unit may have several rows. `COL/UNIT` is then
            the total for each unit.
        independent_rows: Each row was randomised by itself. Without this or `unit`, a table is refused if
            another column looks like the unit.
        totals: Where a row is a total, the column that counts its units. Each metric then counts those of
            them that converted.
        covariate: `COL` or `NUM/DEN` from before the experiment, for CUPED. Empty means no history.
        weights: Every arm's intended weight. Equal by default.
        mde: The relative effect that the experiment was planned for.
        lower_is_better: The metrics that should fall.
        guardrails: Metrics with the lift that is tolerated: 0.1 allows a rise of 10%, -0.02 a fall of 2%.
        by: A column to break the results down by. Beyond 250 values, the smallest are pooled.
        hypothesis: Quoted beside a flat result.
        options: How the files are written: `encoding`, `delimiter`, `decimal` and `sheet`.
    """
    guardrails = guardrails or {}
    names = list(dict.fromkeys([*([metrics] if isinstance(metrics, str) else metrics), *guardrails]))
    _check(names, weights or {}, mde, lower_is_better, guardrails)
    if unit and independent_rows:
        raise InvalidInput("--unit and --independent-rows contradict each other. Give one.")
    if totals and (unit or covariate):
        raise InvalidInput("--unit and --covariate need each unit's own rows, which --totals does not have.")
    if arm is None and options.get("sheet") is None:
        options["sheet"] = "*"
    spelled = [*names, *filter(None, [covariate])]
    parts = (part for name in spelled for part in name.split("/"))
    table = _table(data, arm, [*filter(None, [unit, arm, by, totals]), *spelled, *parts], options)
    layout = Layout(
        {name: _over_units(_quotient(name, table), unit) for name in names},
        _quotient(covariate, table) if covariate else None,
        arm=arm,
        unit=unit,
        by=by,
        totals=totals,
        independent_rows=independent_rows,
    )
    sums, cells = summed(table, layout)
    shares = _shares(cells.arms.names, arm or "its file or sheet", control, weights)
    _require_values(sums)

    falling = {*lower_is_better, *(name for name in guardrails if guardrails[name] > 0)}
    plan = AnalysisPlan(
        name=table.name,
        unit_type=unit or ("unit" if totals else "row"),
        shares=shares,
        metrics={name: sums.metric(name, name in falling) for name in names},
        primary=names[0],
        guardrails={name: Guardrail(margin=abs(lift)) for name, lift in guardrails.items()},
        mde=mde,
        hypothesis=hypothesis,
    )
    report = table_report(plan, sums, cells.names(), by, _population(sums, layout))
    return report if unit or totals or independent_rows else _with_totals_hint(report, sums, len(shares))


def _table(data: Data, arm: str | None, expected: list[str], options: ReadOptions) -> Table:
    try:
        table = Table(data, expected, options)
    except SeveralSheets as error:
        raise InvalidInput(f"{error} {_ONE_EACH}") from None
    if arm and len(table.sources) > 1 and not table.has(arm):
        raise InvalidInput(f"No file or sheet has the column {show(arm)}. {_ONE_EACH}")
    return table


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


def _require_values(sums: Sums) -> None:
    for name in sums.metrics:
        if not any(cell.moments[name].units for cell in sums.cells.values()):
            raise InvalidInput(f"No row has a value for {name}.")


def _with_totals_hint(report: Report, sums: Sums, arms: int) -> Report:
    """A few rows that are totals look like too few units."""
    rows = sum(cell.units for cell in sums.cells.values())
    column = next(iter(sums.metrics.values())).denominator
    if report.verdict.decision != "inconclusive" or not (
        rows == arms or (column and rows < arms * MIN_UNITS)
    ):
        return report
    hint = f"If rows are totals, name the column that counts their units: --totals {show(column or 'COL')}."
    verdict = report.verdict.model_copy(update={"reason": f"{report.verdict.reason} {hint}"})
    return report.model_copy(update={"verdict": verdict})


def _shares(
    arms: list[str], column: str, control: str, given: Mapping[str, float] | None
) -> dict[str, float]:
    """Each arm's expected share of the units, the control first."""
    spellings: dict[str, str] = {}
    for name in arms:
        if (other := spellings.setdefault(label_key(name).casefold(), name)) != name:
            raise InvalidInput(f"{column} holds both {show(other)} and {show(name)}. Spell each arm one way.")

    def spelling_of(name: object) -> str:
        if (found := spellings.get(label_key(str(name)).casefold())) is None:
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


def _population(sums: Sums, layout: Layout) -> str:
    unit, units = layout.unit, sum(cell.units for cell in sums.cells.values())
    if layout.totals:
        return f"The rows are totals over {formatting.count(units, 'unit')}, each counted in one row only."
    if unit is None:
        return f"Each of {formatting.count(units, 'row')} is taken for a separate unit."
    text = f"The rows of each {unit} are one unit, and there are {units:,}."
    for name, metric in sums.metrics.items():
        rows = sum(cell.moments[name].products[ONE, D] for cell in sums.cells.values())
        if metric.denominator == ROWS and rows > units:
            return f"{text} {name} is a mean over rows; {name}/{unit} would be each unit's total."
    return text
