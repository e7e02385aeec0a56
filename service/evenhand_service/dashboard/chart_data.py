"""Builds the charts' series and scales from a report or a config. It computes no statistics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np

from evenhand.bucketing import BUCKETS as LAYER_BUCKETS
from evenhand.protocol.records import EXPOSURE
from evenhand.versions.allocation import size
from evenhand.versions.model import Version
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.histogram import BUCKETS, OVERFLOW, bucket_of, upper_bound
from evenhand_analysis.aggregates.segmenting import DATE
from evenhand_analysis.render import labels
from evenhand_analysis.report.model import (
    BanditResult,
    BreakdownResult,
    Day,
    Figures,
    Latency,
    MetricResult,
    Report,
)
from evenhand_service.dashboard import chart_geometry
from evenhand_service.dashboard.chart_geometry import Annotation, Pair, Plot, Scale, Series

_WIDEST_LIFT = 1.0
_BARS = 40
_TAIL = 0.001
"""The share of observations that a histogram leaves off each end."""


@dataclass(frozen=True)
class LayerShare:
    start: float
    share: float
    colour: str
    reserved: float
    """For its ramp's later steps."""


def layer_shares(version: Version, layer: str) -> dict[str, LayerShare]:
    """Each experiment's share of the layer. A halted one keeps its share until the config stops it."""
    shares, start, allocation = {}, 0.0, version.allocations[layer]
    for index, (name, ranges) in enumerate(allocation.held.items()):
        colour = f"c{1 + index % 7}" if version.latest_phases[name].status == "running" else "idle"
        reserved = size(allocation.reserved.get(name, ())) / LAYER_BUCKETS
        shares[name] = LayerShare(start, size(ranges) / LAYER_BUCKETS, colour, reserved)
        start += shares[name].share + reserved
    return shares


def lift_scale(lifts: Iterable[float], steps: int = 5) -> Scale:
    """The scale stops at ±100%. An interval that goes further is drawn with an arrow."""
    ends = [min(max(lift, -_WIDEST_LIFT), _WIDEST_LIFT) for lift in lifts] or [-0.1, 0.1]
    return chart_geometry.around_zero(ends, chart_geometry.lift_label, steps=steps, least=1e-4)


def shared_axis(results: Iterable[MetricResult]) -> Scale:
    """The primary metric and guardrails set the scale, so a noisy exploratory one cannot squash them."""
    results = list(results)
    deciding = [result for result in results if result.role != "exploratory"] or results
    margins = [result.tolerated_lift for result in deciding if result.tolerated_lift]
    comparisons = [each for result in deciding for each in result.comparisons.values()]
    judged = [each for each in comparisons if each.outcome != "too_early"] or comparisons
    intervals = [each.lift_interval or () for each in judged]
    return lift_scale([*margins, *(end for interval in intervals for end in interval)])


def rate_scale(found: BanditResult) -> Scale:
    ends = [arm.interval[1] for arm in found.arms.values() if arm.interval] or [0.1]
    return chart_geometry.linear(ends, chart_geometry.share_label, steps=5)


def segment_results(breakdown: BreakdownResult, metric: str) -> dict[str, MetricResult]:
    return {
        value: each.metrics[metric] for value, each in breakdown.segments.items() if metric in each.metrics
    }


def event_table(report: Report) -> list[list[str]]:
    """Each arm's count of every type of event but exposures; empty if there are none."""
    kinds = sorted({kind for arm in report.arms.values() for kind in arm.events} - {EXPOSURE})
    rows = [
        [kind, *(f"{arm.events[kind].count if kind in arm.events else 0:,}" for arm in report.arms.values())]
        for kind in kinds
    ]
    return [["Event", *report.arms], *rows] if rows and not report.bandit else []


def over_time(report: Report) -> list[Plot]:
    """In event time, once there are days to compare. Until then, the running figures are all there is."""
    if report.bandit:
        return list(filter(None, [_weights(report, report.bandit)]))
    series = labels.days(report)
    lifts = [plot for name, days in series.items() if (plot := _daily_lifts(report, name, days))]
    units = _units_by_date(report, series[DATE]) if DATE in series else _running_exposures(report)
    return [*lifts, *filter(None, [None if lifts else _running_estimate(report), units])]


def _weights(report: Report, found: BanditResult) -> Plot | None:
    if len(points := found.weights) < 2:
        return None
    series = [
        Series(arm, colour, [(each.time.timestamp(), each.weights[arm]) for each in points])
        for colour, arm in enumerate(found.arms)
    ]
    x = chart_geometry.times(each.time for each in points)
    y = chart_geometry.linear(
        (share for each in series for _, share in each.line), chart_geometry.share_label
    )
    changes = [
        Annotation(each.time.timestamp(), f"v{each.version}", each.summary)
        for each in report.timeline.changes
    ]
    tooltips = {
        each.time: [f"{arm}: {formatting.percent(share)}" for arm, share in each.weights.items()]
        for each in points
    }
    caption = "Each arm's chance of being drawn, as logged (UTC). Dashed lines are config changes."
    return Plot(
        "Weights", caption, x, y, series, [each for each in changes if x.holds(each.x)], _tooltips(tooltips)
    )


def _day_numbers(name: str, days: Mapping[str, Day]) -> tuple[list[int], Scale]:
    if name != DATE:
        numbers = list(map(int, days))
        return numbers, chart_geometry.days(numbers, "{:g}".format)
    numbers = [date.fromisoformat(value).toordinal() for value in days]
    return numbers, chart_geometry.days(numbers, lambda day: f"{date.fromordinal(int(day)):%d %b}")


def _dated_changes(report: Report, x: Scale) -> list[Annotation]:
    """A date's point stands at its noon."""
    changes = [
        Annotation(each.time.toordinal() + each.time.hour / 24 - 0.5, f"v{each.version}", each.summary)
        for each in report.timeline.changes
    ]
    return [each for each in changes if x.holds(each.x)]


def _daily_lifts(report: Report, name: str, days: Mapping[str, Day]) -> Plot | None:
    (numbers, x), series, bounds = _day_numbers(name, days), [], []
    for colour, arm in enumerate(report.metrics[report.primary].comparisons, 1):
        lifts = zip(numbers, (day.comparisons[arm] for day in days.values()), strict=True)
        points = [
            (n, each.lift, *each.lift_interval)
            for n, each in lifts
            if each.lift is not None and each.lift_interval
        ]
        if len(points) > 1:
            series.append(_banded(arm, colour, points))
            # The widest intervals would flatten the rest.
            narrow = sorted(points, key=lambda point: point[3] - point[2])[: math.ceil(0.75 * len(points))]
            bounds += [point[1] for point in points] + [end for point in narrow for end in point[2:]]
    if not series:
        return None
    tooltips: list[tuple[float, str]] = [
        (
            n,
            "\n".join(
                [
                    value if name == DATE else f"Day {value}",
                    *(f"{a}: {c.summary}" for a, c in day.comparisons.items()),
                ]
            ),
        )
        for n, (value, day) in zip(numbers, days.items(), strict=True)
    ]
    own = (
        "Each UTC date's own events"
        if name == DATE
        else "Day 0 is each unit's first 24 hours. Each day's own events"
    )
    return Plot(
        f"Lift in {report.primary} by {name.replace('_', ' ')}",
        f"{own}, against {report.control}, with their interval. Days with too few units are left out.",
        x,
        lift_scale(bounds, steps=4),
        series,
        _dated_changes(report, x) if name == DATE else [],
        tooltips,
        dotted=True,
    )


def _units_by_date(report: Report, days: Mapping[str, Day]) -> Plot:
    numbers, x = _day_numbers(DATE, days)
    dated = list(zip(numbers, days.items(), strict=True))
    series = [
        Series(arm, colour, [(n, day.units[arm]) for n, (_, day) in dated])
        for colour, arm in enumerate(report.arms)
    ]
    y = chart_geometry.linear(
        (count for each in series for _, count in each.line), chart_geometry.count_label, least=1
    )
    tooltips: list[tuple[float, str]] = [
        (n, "\n".join([value, *(f"{arm}: {count:,}" for arm, count in day.units.items())]))
        for n, (value, day) in dated
    ]
    caption = "Those that had joined by the end of each UTC date. Dashed lines are config changes."
    return Plot("Units", caption, x, y, series, _dated_changes(report, x), tooltips)


def _banded(arm: str, colour: int, points: Sequence[tuple[float, float, float, float]]) -> Series:
    """From each x with its estimate and its interval's ends."""
    band = [(x, low) for x, _, low, _ in points] + [(x, high) for x, _, _, high in reversed(points)]
    return Series(arm, colour, [(x, estimate) for x, estimate, _, _ in points], band)


def _running_estimate(report: Report) -> Plot | None:
    series, bounds, tooltips = [], [], defaultdict(list)
    for colour, arm in enumerate(report.metrics[report.primary].comparisons, 1):
        looks = []
        for point in report.timeline.points:
            estimate, interval = report.effect(point.primary.get(arm, Figures()))
            if estimate is not None and interval:
                looks.append((point.time.timestamp(), estimate, *interval))
                tooltips[point.time].append(f"{arm}: {formatting.with_interval(estimate, interval)}")
        if len(looks) > 1:
            series.append(_banded(arm, colour, looks))
            # The first intervals are wide, and would flatten all that came after.
            bounds += [end for _, _, *ends in looks[len(looks) // 4 :] for end in ends]
    if not series:
        return None
    caption = (
        f"The estimate from all events so far, as it stood at each time (UTC), against {report.control}."
    )
    x, annotations = _timeline(report)
    title = labels.KINDS[report.kind].estimate_chart.format(primary=report.primary)
    return Plot(title, caption, x, lift_scale(bounds, steps=4), series, annotations, _tooltips(tooltips))


def _running_exposures(report: Report) -> Plot | None:
    points = report.timeline.points
    if len(points) < 2 or not any(points[-1].exposures.values()):
        return None
    start = [(report.started.timestamp(), 0)] if report.started else []
    series = [
        Series(arm, colour, start + [(each.time.timestamp(), each.exposures.get(arm, 0)) for each in points])
        for colour, arm in enumerate(report.arms)
    ]
    tooltips = {each.time: [f"{arm}: {count:,}" for arm, count in each.exposures.items()] for each in points}
    y = chart_geometry.linear(
        (count for each in series for _, count in each.line), chart_geometry.count_label, least=1
    )
    x, annotations = _timeline(report)
    return Plot(
        "Exposures",
        "Running totals. Dashed lines are config changes.",
        x,
        y,
        series,
        annotations,
        _tooltips(tooltips),
    )


def _tooltips(lines: Mapping[datetime, list[str]]) -> list[tuple[float, str]]:
    return [(time.timestamp(), "\n".join([formatting.clock(time), *each])) for time, each in lines.items()]


def _timeline(report: Report) -> tuple[Scale, list[Annotation]]:
    changes = report.timeline.changes
    annotations = [Annotation(each.time.timestamp(), f"v{each.version}", each.summary) for each in changes]
    times = [each.time for each in report.timeline.points] + [each.time for each in changes]
    return chart_geometry.times(times), annotations


def latency_histograms(report: Report) -> Plot | None:
    shares = {name: _shares(arm.latency) for name, arm in report.arms.items() if arm.latency.buckets}
    if not shares:
        return None
    ends = [
        np.searchsorted(each.cumsum(), np.array([_TAIL, 1 - _TAIL]) * each.sum()) for each in shares.values()
    ]
    first, last = max(int(np.min(ends)) - 2, 0), int(np.max(ends)) + 2
    # Each bar spans a whole number of buckets, or the heights would alternate.
    width = math.ceil((last - first + 1) / _BARS)
    starts = range(first, min(last + 1, OVERFLOW), width)
    edges = [upper_bound(min(start, OVERFLOW) - 1) for start in (*starts, starts[-1] + width)]
    series = []
    for colour, name in enumerate(report.arms):
        if name in shares:
            outline = _steps(edges, [float(shares[name][start : start + width].sum()) for start in starts])
            series.append(Series(name, colour, outline, outline))
    x = chart_geometry.logarithmic(edges[0], edges[-1], lambda ms: f"{ms:,.6g}")
    y = chart_geometry.linear(
        (share for each in series for _, share in each.line), chart_geometry.share_label
    )
    return Plot("Latency, ms", "The share of each arm's requests, on a logarithmic scale.", x, y, series)


def _shares(latency: Latency) -> Floats:
    bounds, counts = np.array(latency.buckets).T
    # The bounds are rounded, so look a little inside each bucket.
    return np.bincount(bucket_of(bounds * 0.995), counts, BUCKETS) / latency.count


def _steps(edges: list[float], heights: list[float]) -> list[Pair]:
    tops = [(edge, height) for index, height in enumerate(heights) for edge in edges[index : index + 2]]
    return [(edges[0], 0), *tops, (edges[-1], 0)]
