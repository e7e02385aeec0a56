"""A report as text for a terminal. Colour only repeats what the words say."""

from collections.abc import Iterable

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.segmenting import DATE, DAYS
from evenhand_analysis.render import bandit_labels, labels
from evenhand_analysis.render.canvas import BOLD, DIM, STYLES, Canvas
from evenhand_analysis.report.model import BanditResult, Comparison, Day, Lift, MetricResult, Report

_REACHES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)
_NAME, _VALUE, _SUMMARY, _OUTCOME = 13, 9, 26, 9
_RECENT = 6
_DAYS_SHOWN = 8
_LEVELS = "▁▂▃▄▅▆▇█"


class _Axis:
    """The scale that every bar shares, from −reach to +reach. It shows a lift or a preference."""

    def __init__(self, report: Report, results: Iterable[MetricResult | Day], width: int) -> None:
        self._plotted = report.effect
        # The metric that decides sets the scale. Whatever lies beyond it ends in an arrow.
        comparisons = [each for result in results for each in result.comparisons.values()]
        comparisons = [each for each in comparisons if each.outcome != "too_early"] or comparisons
        widest = max((abs(end) for each in comparisons for end in self._plotted(each)[1] or ()), default=1)
        self._reach = next((reach for reach in _REACHES if reach >= widest), _REACHES[-1])
        self._half = (width - 1) // 2
        self.width = 2 * self._half + 1

    @property
    def scale(self) -> str:
        return f"{-self._reach:+.0%}".ljust(self._half) + "0" + f"{self._reach:+.0%}".rjust(self._half)

    def _column(self, lift: float) -> int:
        # Only zero itself lands on the zero line, so a bar touches it only if its interval does.
        steps = min(self._half, max(1, round(abs(lift) / self._reach * self._half))) if lift else 0
        return self._half + (steps if lift > 0 else -steps)

    def bar(self, comparison: Comparison | Lift, margin: float | None) -> str:
        estimate, interval = self._plotted(comparison)
        if not interval:
            return ""
        cells, (low, high) = [" "] * self.width, interval
        cells[self._half] = "│"
        for column in range(self._column(low), self._column(high) + 1):
            cells[column] = "┼" if column == self._half else "─"
        if margin and abs(margin) <= self._reach:
            cells[self._column(margin)] = "¦"
        cells[0] = "<" if low < -self._reach else cells[0]
        cells[-1] = ">" if high > self._reach else cells[-1]
        if estimate is not None and abs(estimate) <= self._reach:
            cells[self._column(estimate)] = "●"
        return "".join(cells)


def render(report: Report, width: int = 80, colour: bool = False) -> str:
    canvas = Canvas(width, colour)
    canvas.prose(f"{report.experiment} ({labels.subtitle(report)})", 0, "", BOLD)
    canvas.prose(report.description, 0, "", DIM)
    canvas.lines.append("")
    decision = labels.decision(report)
    canvas.prose(
        report.verdict.reason, len(decision) + 2, decision, BOLD, STYLES.get(report.verdict.decision)
    )
    for label, text in labels.flat_parts(report):
        canvas.prose(text, 16, f"  {label}", DIM)
    if report.ramp:
        canvas.heading("Ramp")
        canvas.prose(report.ramp.summary)
    _health(canvas, report)
    _table(canvas, labels.arm_table(report))
    if merged := report.interleaving:
        _table(canvas, labels.ranker_table(merged))
        canvas.prose(merged.summary)
    if report.bandit:
        _bandit(canvas, report.bandit)

    bar_width = canvas.width - _NAME - _VALUE - _SUMMARY - _OUTCOME - 3
    scaling = [
        each for each in report.metrics.values() if each.role == ("guardrail" if report.bandit else "primary")
    ]
    axis = _Axis(report, scaling, bar_width)
    for title, results in labels.by_role(report):
        canvas.heading(title, axis.scale)
        for name, result in results.items():
            _metric(canvas, report, axis, f"{name} ({result.better} is better)", result)
    _over_time(canvas, report, bar_width)
    if breakdown := report.breakdown:
        shown = [
            (each, own) for each in breakdown.segments.values() if (own := each.metrics.get(report.primary))
        ]
        axis = _Axis(report, (result for _, result in shown), bar_width)
        canvas.heading(formatting.one_line(f"{report.primary} by {breakdown.dimension}"), axis.scale)
        canvas.prose(breakdown.summary)
        canvas.prose(breakdown.note, 2, "", DIM)
        for segment, result in shown:
            units = formatting.count(sum(segment.units.values()), "unit")
            _metric(canvas, report, axis, f"{segment.label} ({units})", result)
    if history := labels.history(report):
        canvas.heading("Timeline (UTC)")
        for entry in history[-_RECENT:]:
            canvas.prose(entry)
    canvas.lines.append("")
    legend = labels.KINDS[report.kind].legend
    canvas.prose(" ".join([legend] * any(labels.by_role(report)) + labels.footnotes(report)), 0, "", DIM)
    return "\n".join(line.rstrip() for line in canvas.lines)


def _health(canvas: Canvas, report: Report) -> None:
    canvas.heading("Health")
    always = [report.health.get(name) for name in ("srm", "coin", "propensities")]
    shown = [c for c in report.health.values() if c in always or c.status in ("warn", "fail") or c.delays]
    for check in shown:
        text = f"{check.title}: {check.detail} {check.advice or ''}"
        canvas.prose(text, 11, f"  {check.status}", STYLES.get(check.status))
    for status in ("pending", "pass"):
        if titles := [c.title for c in report.health.values() if c.status == status and c not in shown]:
            canvas.prose(", ".join(titles).capitalize() + ".", 11, f"  {status}", STYLES.get(status))


def _table(canvas: Canvas, rows: list[list[str]]) -> None:
    table = [[formatting.one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for index, (name, *cells) in enumerate(table):
        figures = "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True))
        if index:
            canvas.lines.append(f"  {name.ljust(widths[0])}{figures}")
        else:
            canvas.heading(f"{name.ljust(widths[0] + 2)}{figures}")


def _bandit(canvas: Canvas, found: BanditResult) -> None:
    (_, *columns), *rows = bandit_labels.standings_table(found)
    _table(canvas, [[f"With a {found.reward}", *columns], *rows])
    canvas.prose(found.gain.summary if found.gain else "")
    if found.contexts:
        _table(canvas, bandit_labels.context_table(found))
    if len(found.weights) < 2:
        return
    first, last = (f"{each.time:%Y-%m-%d %H:%M:%S}" for each in (found.weights[0], found.weights[-1]))
    canvas.heading("Weights over time", f"{first} to {last} UTC")
    name_width = max(map(len, found.arms))
    step = -(-len(found.weights) // max(canvas.width - name_width - 4, 10))
    for arm in found.arms:
        weights = [each.weights[arm] for each in found.weights[::-step][::-1]]
        line = "".join(_LEVELS[round(each * (len(_LEVELS) - 1))] if each else " " for each in weights)
        canvas.lines.append(f"  {arm:<{name_width}}  {line}")


def _over_time(canvas: Canvas, report: Report, bar_width: int) -> None:
    """The last dates, and the first days since exposure. A breakdown gives the rest."""
    for name, days in labels.days(report).items():
        if report.breakdown and report.breakdown.dimension == name:
            continue
        shown = dict(list(days.items())[-_DAYS_SHOWN:] if name == DATE else list(days.items())[:_DAYS_SHOWN])
        axis = _Axis(report, shown.values(), bar_width)
        canvas.heading(formatting.one_line(f"{report.primary} by {name.replace('_', ' ')}"), axis.scale)
        for course in labels.courses(report) if name == DAYS else ():
            canvas.prose(course)
        for arm in report.metrics[report.primary].comparisons:
            canvas.prose(arm)
            for value, day in shown.items():
                label, lift = value if name == DATE else f"day {value}", day.comparisons[arm]
                summary = "" if lift.outcome == "too_early" else lift.summary
                start = f"    {label:<10}{formatting.number(day.values[arm]):>{_NAME + _VALUE - 14}}"
                _compared(canvas, axis, f"{start}  {summary} ", lift, axis.bar(lift, None))
        if len(shown) < len(days):
            canvas.prose(f"`--by {name}` shows all {len(days):,}.", 2, "", DIM)


def _metric(canvas: Canvas, report: Report, axis: _Axis, title: str, result: MetricResult) -> None:
    canvas.prose(title)
    for arm, value in result.values.items():
        name = f"    {formatting.one_line(arm)}"
        if len(name) > _NAME:
            canvas.lines.append(name)
            name = ""
        row = f"{name:<{_NAME}}{formatting.number(value):>{_VALUE}}"
        if not (comparison := result.comparisons.get(arm)):
            canvas.lines.append(row)
            continue
        if premature := labels.is_premature(report, comparison):
            _compared(canvas, axis, row, comparison.model_copy(update={"outcome": "too_early"}), "")
        else:
            bar = axis.bar(comparison, result.tolerated_lift)
            colon = ":" if comparison.adjustments else ""
            _compared(canvas, axis, f"{row}  {comparison.summary}{colon} ", comparison, bar)
        for remark in labels.remarks(result, comparison, premature):
            canvas.prose(remark, 6, "", DIM)


def _compared(canvas: Canvas, axis: _Axis, row: str, comparison: Comparison | Lift, bar: str) -> None:
    row, style = row.ljust(_NAME + _VALUE + _SUMMARY + 2), STYLES.get(comparison.outcome)
    outcome = labels.outcome(comparison)
    gap = " " * (canvas.width - axis.width - len(row) - len(outcome))
    # A long summary pushes the bar to a line of its own, where it still lines up with the axis.
    gap = gap or "\n" + " " * (canvas.width - axis.width)
    canvas.lines.append(row + canvas.paint(outcome, style) + (gap + canvas.paint(bar, style) if bar else ""))
