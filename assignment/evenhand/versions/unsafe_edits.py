"""Finds the edits that a running phase forbids: to its units, its arms' params or what it measures."""

from collections.abc import Iterator, Mapping

from evenhand.bucketing import bucket_count
from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.config.model import Config, Entry, Experiment, Holdout
from evenhand.config.targeting import meaning
from evenhand.errors import ErrorDetail
from evenhand.formatting import show
from evenhand.versions.model import Phase


def unsafe_changes(phase: Phase, old: Config, entry: Entry, new: Config) -> Iterator[ErrorDetail]:
    """Why `entry` of the new config cannot continue the running `phase`. Each message is a clause."""
    before, after = phase.definition, entry.definition
    if entry.layer != phase.layer:
        yield ErrorDetail(
            entry.path, f"moving from layer {show(phase.layer)} to {show(entry.layer)} redraws its units"
        )
        return
    if entry.unit_type != phase.unit_type:
        message = f"{_change(phase.unit_type, entry.unit_type)} redraws its units"
        yield ErrorDetail((*entry.path[:2], "unit_type"), message)
    if entry.layer is not None:
        yield from _membership(before, entry)
        yield from _arms(before, entry)
        yield from _defaults(before, old.layers[entry.layer].defaults, entry.layer, new)
    elif old.holdout and new.holdout:
        yield from _holdout(old.holdout, old, new.holdout, new)
    for field in ("kind", "trigger", "reward", "context", "mde", "goal", "primary"):
        if (was := getattr(before, field)) != (now := getattr(after, field)):
            yield ErrorDetail((*entry.path, field), f"{_change(was, now)} changes the question")
    same_primary = before.primary == after.primary and kind_of(before).uses_metrics
    if (
        same_primary
        and before.goal == "improve"
        and _estimand(old.metrics[before.primary]) != _estimand(new.metrics[after.primary])
    ):
        yield ErrorDetail(("metrics", after.primary), "redefining the primary metric changes the question")


def holds_out_more(running: Holdout | None, new: Holdout) -> bool:
    """Whether `new` takes units that experiments may have now."""
    return (
        running is None
        or (running.name, running.unit_type) != (new.name, new.unit_type)
        or bucket_count(running.traffic) < bucket_count(new.traffic)
    )


def _change(was: object, now: object) -> str:
    return f"going from {show(was)} to {show(now)}"


def _estimand(metric: Metric) -> object:
    return metric.key, metric.quantile, metric.higher_is_better


def _membership(before: Experiment, entry: Entry) -> Iterator[ErrorDetail]:
    after = entry.definition
    if bucket_count(after.traffic) < bucket_count(before.traffic):
        yield ErrorDetail((*entry.path, "traffic"), f"{_change(before.traffic, after.traffic)} drops units")
    for name in before.targeting | after.targeting:
        was, now = (
            meaning(each.targeting[name]) if name in each.targeting else None for each in (before, after)
        )
        if was != now:
            rules = (each.model_dump(exclude_none=True)["targeting"].get(name) for each in (before, after))
            yield ErrorDetail((*entry.path, "targeting", name), f"{_change(*rules)} changes who takes part")


def _arms(before: Experiment, entry: Entry) -> Iterator[ErrorDetail]:
    after, path = entry.definition, (*entry.path, "arms")
    names = [[arm.name for arm in each.arms] for each in (before, after)]
    if names[0] != names[1]:
        yield ErrorDetail(path, f"{_change(*names)} moves units between arms")
        return
    if before.arm_limits != after.arm_limits:
        weights = ([arm.weight for arm in each.arms] for each in (before, after))
        yield ErrorDetail(path, f"{_change(*weights)} in weight moves units between arms")
    for index, (was, now) in enumerate(zip(before.arms, after.arms, strict=True)):
        if canonical(was.params) != canonical(now.params):
            yield ErrorDetail(
                (*path, index, "params"), f"{_change(was.params, now.params)} alters arm {now.name}"
            )


def _defaults(
    before: Experiment, old: Mapping[str, object], layer: str, new: Config
) -> Iterator[ErrorDetail]:
    defaults = new.layers[layer].defaults
    for name in before.parameters:
        if (name in old, canonical(old.get(name))) != (name in defaults, canonical(defaults.get(name))):
            message = f"{_change(old.get(name), defaults.get(name))} alters what the arms are compared with"
            yield ErrorDetail(("layers", layer, "defaults", name), message)


def _holdout(before: Holdout, old: Config, after: Holdout, new: Config) -> Iterator[ErrorDetail]:
    if bucket_count(before.traffic) != bucket_count(after.traffic):
        message = f"{_change(before.traffic, after.traffic)} moves units into or out of the holdout"
        yield ErrorDetail(("holdout", "traffic"), message)
    # Pinning a default at its present value, as a launch changes it for the rest, alters nothing.
    was, now = _all_defaults(old) | before.params, _all_defaults(new) | after.params
    for name in before.params | after.params:
        if name in was and name in now and canonical(was[name]) != canonical(now[name]):
            message = f"{_change(was[name], now[name])} alters what held-out units get"
            yield ErrorDetail(("holdout", "params", name), message)


def _all_defaults(config: Config) -> dict[str, object]:
    return {name: value for layer in config.layers.values() for name, value in layer.defaults.items()}
