"""The geometry of charts.

Positions are percentages of the frame, so a chart fits any width while its text keeps its size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

Label = Callable[[float], str]
Pair = tuple[float, float]

_DAY_S = 86_400
_TIME_STEPS_S = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, _DAY_S)


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def at(self, value: float, overshoot: float = 0) -> float:
        """From 0 to 100. A value beyond the scale stops `overshoot` past its end."""
        low, high = self.low, self.high
        if self.logarithmic:
            value, low, high = map(math.log, (value, low, high))
        return round(min(max(100 * (value - low) / (high - low), -overshoot), 100 + overshoot), 2)


def linear(values: Iterable[float], label: Label, *, steps: int = 4, least: float = 1e-9) -> Scale:
    """From one round number to another, around zero and the values. Ticks are at least `least` apart."""
    low, high = min(ends := [0.0, *values]), max(ends)
    rough = max((high - low) / steps, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return Scale(first * step, last * step, [(n * step, label(n * step)) for n in range(first, last + 1)])


def around_zero(values: Sequence[float], label: Label, *, steps: int = 5, least: float = 1e-9) -> Scale:
    """Zero has room on both sides, so that an interval is seen to clear it."""
    room = max(*map(abs, values), least) / 20
    return linear([*values, -room, room], label, steps=steps, least=least)


def logarithmic(low: float, high: float, label: Label) -> Scale:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)):
        ticks = [
            tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high
        ]
        if len(ticks) <= 7:
            break
    return Scale(low, high, [(tick, label(tick)) for tick in ticks or (low, high)], logarithmic=True)


def times(moments: Iterable[datetime]) -> Scale:
    """In epoch seconds, labelled in UTC."""
    seconds = [moment.timestamp() for moment in moments]
    low = min(seconds)
    high = max(*seconds, low + 1)
    rough = (high - low) / 4
    step = next((each for each in _TIME_STEPS_S if each >= rough), math.ceil(rough / _DAY_S) * _DAY_S)
    form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 21_600 else "%a %H:%M" if step < _DAY_S else "%d %b"
    ticks = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    return Scale(low, high, [(tick, datetime.fromtimestamp(tick, UTC).strftime(form)) for tick in ticks])


def days(numbers: Sequence[int], label: Label) -> Scale:
    """With a few ticks on whole days, from the first."""
    low, high = min(numbers), max(numbers)
    step = next((each for each in (1, 2, 7) if high - low <= 6 * each), 7 * math.ceil((high - low) / 42))
    return Scale(low - 0.5, high + 0.5, [(day, label(day)) for day in range(low, high + 1, step)])


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    line: Sequence[Pair]
    area: Sequence[Pair] = ()
    """A polygon to shade: an interval's band, or what lies under the line."""


@dataclass(frozen=True)
class Annotation:
    """A labelled vertical line, such as a config change."""

    x: float
    label: str
    detail: str = ""


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    x: Scale
    y: Scale
    series: list[Series]
    annotations: list[Annotation] = field(default_factory=list)
    tooltips: list[tuple[float, str]] = field(default_factory=list)
    """The figures at each x, shown under the pointer."""
    dotted: bool = False
    """Each point is marked, as it is an estimate of its own."""

    def points(self, pairs: Iterable[Pair]) -> str:
        """For an SVG polyline in a 100 by 100 box, which clips what leaves it."""
        return " ".join(f"{self.x.at(x):g},{100 - self.y.at(y, overshoot=1000):g}" for x, y in pairs)

    def labelled_annotations(self) -> list[tuple[Annotation, bool]]:
        """Each annotation, and whether its label fits. Where labels would overlap, the later one wins."""
        spaced, taken = [], math.inf
        for annotation in sorted(self.annotations, key=lambda each: -each.x):
            if fits := taken - self.x.at(annotation.x) > 8:
                taken = self.x.at(annotation.x)
            spaced.append((annotation, fits))
        return spaced


def lift_label(lift: float) -> str:
    return f"{100 * lift:+,.6g}%".replace("-", "−") if lift else "0"


def share_label(share: float) -> str:
    return f"{100 * share:,.4g}%"


def count_label(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.4g}"
