"""`evenhand size`: the sample size for an effect, or the minimum detectable effect for a sample size."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand.formatting import show, suggest
from evenhand_analysis.formatting import percent
from evenhand_service.cli import archive_options
from evenhand_service.cli.output import Json, print_json, print_table, say

if TYPE_CHECKING:
    from evenhand_analysis.sizing.duration import Horizon
    from evenhand_analysis.sizing.sample_size import Baseline, Design, Size
    from evenhand_service.history.reading import Reading

_SMALL, _LARGE = 1e-9, 1e15
_Sized = TypeVar("_Sized", bound="Size")


def size(
    baseline: Annotated[
        float | None, typer.Option(help="The control's value. Without --sd, a proportion.")
    ] = None,
    mde: Annotated[float | None, typer.Option(help="The relative effect to detect: 0.06 is 6%.")] = None,
    units: Annotated[int | None, typer.Option(help="The units in all arms, to find the effect.")] = None,
    sd: Annotated[
        float | None, typer.Option(help="Between units: of a mean, or of a ratio's numerator.")
    ] = None,
    denominator: Annotated[
        str | None,
        typer.Option(metavar="MEAN,SD,CORRELATION", help="A ratio's denominator, a unit at a time."),
    ] = None,
    weights: Annotated[str, typer.Option(help="The arms' weights, the control first.")] = "1,1",
    trigger_rate: Annotated[float, typer.Option(help="The share of units that fire the trigger.")] = 1.0,
    guardrail: Annotated[
        list[str] | None,
        typer.Option(metavar="BASELINE,MARGIN[,SD]", help="A negative margin tolerates a fall. Repeatable."),
    ] = None,
    units_per_day: Annotated[float | None, typer.Option(help="New units a day, to answer in days.")] = None,
    alpha: Annotated[float, typer.Option(help="Two-sided. Reports use 0.05.")] = 0.05,
    power: float = 0.8,
    goal: Annotated[
        Literal["improve", "no_harm"], typer.Option(help="With no_harm, the guardrails alone set the size.")
    ] = "improve",
    margin: Annotated[
        float | None, typer.Option(help="With --goal no_harm and --from-metric, that metric's margin.")
    ] = None,
    ramp: Annotated[
        str | None,
        typer.Option(metavar="SHARES", help="Each step's share of the layer, as in 0.02,0.1,0.5,1."),
    ] = None,
    every: Annotated[str, typer.Option(help="With --ramp, the time at each step.")] = "1d",
    as_json: Json = False,
    from_metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Take this metric's variance and traffic from the archive."),
    ] = None,
    traffic: Annotated[float, typer.Option(help="With --from-metric, the experiment's share.")] = 1.0,
    unit_type: Annotated[str, typer.Option(help="With --from-metric.")] = "user",
    wait: archive_options.Wait = archive_options.WAIT_S,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: archive_options.Namespace = None,
    redis: archive_options.Redis = None,
    kafka: archive_options.Kafka = None,
    engine: archive_options.Engine = None,
) -> None:
    """Size an experiment before launch."""
    from evenhand_analysis.sizing.duration import forecast
    from evenhand_analysis.sizing.sample_size import (
        MAX_MDE,
        Design,
        size_for_effect,
        size_for_no_harm,
        size_for_units,
    )

    guardrails = {}
    for index, text in enumerate(guardrail or (), 1):
        value, tolerated, *spread = _numbers("--guardrail", text, range(2, 4), "0.3,-0.02 or 12,0.1,30")
        _within("--guardrail's margin, without its sign,", abs(tolerated), 1e-6, MAX_MDE)
        guardrails[f"guardrail {index}"] = (_baseline("--guardrail's ", value, *spread), tolerated)
    shares = _shares(ramp) if ramp else []
    if shares and traffic != 1:
        raise InvalidInput("--ramp gives the experiment's shares. Leave out --traffic.")
    if shares and from_metric is None and units_per_day is None:
        raise InvalidInput(
            "--ramp changes only the days. Give the layer's --units-per-day, or --from-metric."
        )
    final = shares[-1] if shares else 1
    design = Design(
        weights=tuple(
            _within("--weights", w, 1e-6, 1e6) for w in _numbers("--weights", weights, range(2, 101), "90,10")
        ),
        trigger_rate=_within("--trigger-rate", trigger_rate, _SMALL, 1),
        guardrails=guardrails,
        units_per_day=None
        if units_per_day is None
        else final * _within("--units-per-day", units_per_day, _SMALL, _LARGE),
        alpha=_within("--alpha", alpha, 1e-6, 0.5),
        power=_within("--power", power, 0.5, 0.9999),
        ramped=bool(shares),
    )
    if goal == "no_harm":
        if (baseline, mde, units, sd, denominator) != (None,) * 5 or not (from_metric or guardrails):
            raise InvalidInput(
                "With --goal no_harm there is no effect to find. Give each --guardrail, as in 0.3,-0.02, "
                "or --from-metric with its --margin."
            )
        if (from_metric is None) != (margin is None):
            raise InvalidInput("Give --margin and --from-metric together.")
    elif margin is not None:
        raise InvalidInput("--margin goes with --goal no_harm.")
    elif (mde is None) == (units is None):
        raise InvalidInput("Give either --mde, to find the units, or --units, to find the effect.")
    size_for = partial(
        size_for_effect, mde=_within("--mde", 1 if mde is None else mde, 1e-6, MAX_MDE), design=design
    )
    if units is not None:
        size_for = partial(size_for_units, units=int(_within("--units", units, 1, _LARGE)), design=design)

    if from_metric is None and (baseline is not None or goal == "no_harm"):
        if traffic != 1:
            raise InvalidInput("--traffic goes with --from-metric. Without that, give --units-per-day.")
        if baseline is None:
            found = size_for_no_harm(design)
        else:
            found = size_for(
                _baseline("--", baseline, sd) if denominator is None else _ratio(baseline, sd, denominator)
            )
        print_size(_on_ramp(found, shares, every), as_json, goal)
    elif from_metric is not None and (baseline, sd, denominator, units_per_day) == (None,) * 4:
        share = final * _within("--traffic", traffic, 1e-4, 1)
        with archive_options.reading(
            wait,
            data_dir=data_dir,
            archive=archive,
            namespace=namespace,
            redis=redis,
            kafka=kafka,
            engine=engine,
        ) as opened:
            horizons, metric = (
                _horizons(opened, from_metric, unit_type),
                opened.version.config.metrics[from_metric],
            )
        if margin is not None:
            lift = _within("--margin", margin, 1e-6, MAX_MDE) * (-1 if metric.higher_is_better else 1)
            horizons = [each.as_guardrail() for each in horizons]
            size_for = partial(_size_as_guardrail, name=from_metric, tolerated=lift, design=design)
        result = _on_ramp(forecast(horizons, size_for, share), shares, every)
        print_size(result, as_json, goal)
        if not as_json:
            say(result.basis)
    else:
        raise InvalidInput(
            "Give either --baseline, or --from-metric without --sd, --denominator and --units-per-day."
        )


def _size_as_guardrail(baseline: "Baseline", *, name: str, tolerated: float, design: "Design") -> "Size":
    from evenhand_analysis.sizing.sample_size import size_for_no_harm

    return size_for_no_harm(replace(design, guardrails={name: (baseline, tolerated), **design.guardrails}))


def _shares(ramp: str) -> list[float]:
    shares = [
        _within("--ramp", each, 1e-4, 1) for each in _numbers("--ramp", ramp, range(2, 52), "0.02,0.1,1")
    ]
    if any(later <= earlier for earlier, later in pairwise(shares)):
        raise InvalidInput(f"--ramp is {ramp[:60]!r}. Each share must be above the one before.")
    return shares


def _on_ramp(result: _Sized, shares: list[float], every: str) -> _Sized:
    from evenhand.config.fields import duration_ms
    from evenhand_analysis.sizing.duration import days_on_ramp

    if not shares or result.days is None:
        return result
    try:
        step_days = duration_ms(every) / DAY_MS
    except ValueError as error:
        raise InvalidInput(f"--every: {error}") from None
    return result.model_copy(update={"days": days_on_ramp(result.days, shares, step_days)})


def _horizons(opened: "Reading", name: str, unit_type: str) -> list["Horizon"]:
    from evenhand_service.history.sizing import horizons

    if name not in (metrics := opened.version.config.metrics):
        raise InvalidInput(f"The applied config has no metric {show(name)}. {suggest(name, metrics)}")
    try:
        return horizons(opened.engine, opened.snapshot, metrics[name], unit_type)
    except InvalidInput as error:
        raise InvalidInput(f"{name} cannot be sized from the archive. {error}") from None


def print_size(result: "Size", as_json: bool, goal: str = "improve") -> None:
    if as_json:
        print_json(result.model_dump())
        return
    sequential = (result.mde, result.sequential_per_arm, result.sequential_total)
    fixed = (result.fixed_horizon_mde, result.fixed_horizon_per_arm, result.fixed_horizon_total)
    tests = {"Sequential (look at any time)": sequential, "Fixed horizon (one look)": fixed}
    print_table(
        ("Test", "Margin" if goal == "no_harm" else "Effect", "Largest arm", "All arms"),
        [(name, percent(effect), f"{arm:,}", f"{total:,}") for name, (effect, arm, total) in tests.items()],
    )
    say(f"\nEach comparison has {percent(result.power)} power at a two-sided alpha of {result.alpha:.3g}.")
    for name, total in result.guardrail_totals.items():
        most = ", more than the primary metric" if name == result.limited_by and goal == "improve" else ""
        say(f"To pass, {name} needs {total:,} units in all{most}.")
    if result.days is not None:
        say(f"The sequential test takes up to {max(result.days, 0.1):,.1f} days.")


def _within(option: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise InvalidInput(f"{option} is {value}. Give a number from {low:g} to {high:g}.")
    return value


def _numbers(option: str, text: str, counts: range, example: str) -> list[float]:
    try:
        if len(numbers := [float(part) for part in text.split(",")]) in counts:
            return numbers
    except ValueError:
        pass
    raise InvalidInput(f"{option} is {text[:60]!r}. Give numbers between commas, as in {example}.")


def _baseline(prefix: str, value: float, sd: float | None = None) -> "Baseline":
    from evenhand_analysis.sizing.sample_size import Baseline

    _within(f"{prefix}baseline", value, _SMALL, _LARGE)
    if sd is not None:
        return Baseline(value, _within(f"{prefix}sd", sd, _SMALL, _LARGE) ** 2)
    if value >= 1:
        raise InvalidInput(
            f"{prefix}baseline is {value:g}, but a proportion is below 1. A mean needs {prefix}sd."
        )
    return Baseline(value)


def _ratio(value: float, sd: float | None, denominator: str) -> "Baseline":
    from evenhand_analysis.sizing.sample_size import Baseline

    if sd is None:
        raise InvalidInput("--denominator needs --sd, the standard deviation of a unit's numerator.")
    mean, spread, correlation = _numbers("--denominator", denominator, range(3, 4), "20,25,0.6")
    return Baseline.of_ratio(
        _within("--baseline", value, _SMALL, _LARGE),
        _within("--sd", sd, _SMALL, _LARGE),
        _within("--denominator's mean", mean, _SMALL, _LARGE),
        _within("--denominator's sd", spread, 0, _LARGE),
        _within("--denominator's correlation", correlation, -0.999999, 0.999999),
    )
