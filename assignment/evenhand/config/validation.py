"""Validates the rules of a config that span several fields.

They are separate from the models, so that a stored version still loads after a rule has been tightened.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from evenhand.bucketing import BUCKETS, bucket_count
from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.config.model import MAX_CONTEXTS, Config, Entry, Layer
from evenhand.errors import ErrorDetail, FieldPath
from evenhand.formatting import show, suggest

MAX_METRICS = 200
# Every worker builds each arm's reply in advance, with a copy of its layer's defaults.
# A bandit has a reply for each arm in each context.
MAX_ANSWER_BYTES = 32 * 2**20


def check(config: Config) -> Iterator[ErrorDetail]:
    yield from _duplicates(config.dimensions, ("dimensions",))
    if len(config.metrics) > MAX_METRICS:
        message = f"there are {len(config.metrics)}, with the built-in ones. Keep at most {MAX_METRICS}."
        yield ErrorDetail(("metrics",), message)
    for name, metric in config.metrics.items():
        yield from check_metric(metric, ("metrics", name))
    first: dict[str, Entry] = {}
    for entry in config.entries():
        if (other := first.setdefault(entry.name, entry)) is not entry:
            owner = f"an experiment in layer {other.layer}" if other.layer else "the holdout"
            yield ErrorDetail(entry.path, f"{show(entry.name)} already names {owner}. Rename one of them.")
        yield from _arms(entry)
        yield from kind_of(entry.definition).check(entry, config)
        yield from _durations(entry)
        yield from _bandit_fields(entry)
        yield from _goal(entry)
        yield from _ramp(entry)
    for name, layer in config.layers.items():
        yield from _overrides(name, layer)
    yield from _parameters(config)
    yield from _answer_size(config)


def check_metric(metric: Metric, path: FieldPath) -> Iterator[ErrorDetail]:
    if metric.ratio and len(set(metric.terms)) == 1:
        name = metric.events[0]
        yield ErrorDetail(
            (*path, "ratio"),
            f"both sides are the same, so it is always 1. For the mean value, write {{mean: {name}}}.",
        )


def _duplicates(names: Iterable[str], path: FieldPath) -> Iterator[ErrorDetail]:
    seen = set()
    for index, name in enumerate(names):
        if name in seen:
            yield ErrorDetail((*path, index), f"{show(name)} is listed twice. Remove or rename one.")
        seen.add(name)


def _arms(entry: Entry) -> Iterator[ErrorDetail]:
    experiment = entry.definition
    names = [arm.name for arm in experiment.arms]
    yield from _duplicates(names, (*entry.path, "arms"))
    limits = experiment.arm_limits
    for index, (start, end) in enumerate(zip([0, *limits], limits, strict=False)):
        if start == end:
            yield ErrorDetail(
                (*entry.path, "arms", index, "weight"),
                f"{experiment.arms[index].weight} is under 1/{BUCKETS} of all weights, "
                "so the arm would get no units. Raise it.",
            )
    for unit, arm in experiment.overrides.items():
        if arm not in names:
            yield ErrorDetail(
                (*entry.path, "overrides", unit), f"{show(arm)} is not an arm. {suggest(arm, names)}"
            )


def _durations(entry: Entry) -> Iterator[ErrorDetail]:
    experiment = entry.definition
    if (longest := experiment.max_duration_ms) is not None and longest < experiment.min_duration_ms:
        yield ErrorDetail(
            (*entry.path, "max_duration"),
            f"{experiment.max_duration} is shorter than min_duration, {experiment.min_duration}. "
            "Raise it, or set a lower min_duration.",
        )


def _goal(entry: Entry) -> Iterator[ErrorDetail]:
    experiment = entry.definition
    if experiment.goal != "no_harm":
        return
    if experiment.kind != "ab":
        yield ErrorDetail((*entry.path, "goal"), "only an A/B test can show no harm. Remove `goal`.")
    elif all(guardrail.halt_only for guardrail in experiment.guardrails.values()):
        yield ErrorDetail(
            (*entry.path, "guardrails"),
            "with `goal: no_harm` the guardrails decide, and none here can pass. Add one that is not "
            "`halt_only`, as in {ctr: 0.02}.",
        )
    elif experiment.mde is not None:
        message = "with `goal: no_harm` there is no effect to detect, as the margins set the size. Remove it."
        yield ErrorDetail((*entry.path, "mde"), message)


def _ramp(entry: Entry) -> Iterator[ErrorDetail]:
    experiment, path = entry.definition, (*entry.path, "ramp")
    if (ramp := experiment.ramp) is None:
        return
    if experiment.kind != "ab":
        yield ErrorDetail(
            path, "only an A/B test ramps by itself. Remove `ramp`, and raise `traffic` by hand."
        )
        return
    for index, (before, share) in enumerate(pairwise((0, *ramp.to))):
        if bucket_count(share) <= bucket_count(before):
            message = f"{share:g} is not above {before:g}. A ramp only rises, as in [0.1, 0.5, 1]."
            yield ErrorDetail((*path, "to", index), message)
    if not experiment.traffic:
        message = "a ramp needs units to judge its first step by. Start above 0, as in 0.02."
        yield ErrorDetail((*entry.path, "traffic"), message)
    if ramp.every_ms < 1000:
        yield ErrorDetail((*path, "every"), f"{ramp.every} is too short to judge a step by. Use at least 1s.")
    if ramp.then and experiment.targeting:
        yield ErrorDetail(
            (*path, "then"),
            "a ship reaches every unit, also those that `targeting` kept out of the test. Remove `then`, and "
            "ship by hand.",
        )
    if ramp.then and experiment.goal == "no_harm" and len(experiment.arms) > 2:
        message = (
            "several arms may do no harm, and nothing chooses among them. Remove `then`, or keep two arms."
        )
        yield ErrorDetail((*path, "then"), message)


def _bandit_fields(entry: Entry) -> Iterator[ErrorDetail]:
    if not kind_of(entry.definition).draws_per_request:
        for field in ("every", "context", "floor"):
            if getattr(entry.definition, field):
                message = f"only a bandit has `{field}`. Remove it, or add `kind: bandit`."
                yield ErrorDetail((*entry.path, field), message)


def _overrides(layer_name: str, layer: Layer) -> Iterator[ErrorDetail]:
    first: dict[str, str] = {}
    for name, experiment in layer.experiments.items():
        for unit in experiment.overrides if experiment.status == "running" else ():
            if (other := first.setdefault(unit, name)) != name:
                yield ErrorDetail(
                    ("layers", layer_name, "experiments", name, "overrides", unit),
                    f"{show(unit)} is also overridden in {other}, and a unit is in one experiment "
                    "of a layer. Remove one override.",
                )


def _parameter_paths(layer: Layer) -> Iterator[tuple[str, FieldPath]]:
    for parameter in layer.defaults:
        yield parameter, ("defaults", parameter)
    for name, experiment in layer.experiments.items():
        for index, arm in enumerate(experiment.arms):
            for parameter in arm.params:
                yield parameter, ("experiments", name, "arms", index, "params", parameter)


def _parameters(config: Config) -> Iterator[ErrorDetail]:
    owners: dict[str, str] = {}
    for name, layer in config.layers.items():
        for parameter, path in _parameter_paths(layer):
            if (owner := owners.setdefault(parameter, name)) != name:
                yield ErrorDetail(
                    ("layers", name, *path),
                    f"{show(parameter)} belongs to layer {owner}, and a parameter has one layer. "
                    "Rename it, or run the experiment there.",
                )
    for parameter in config.holdout.params if config.holdout else ():
        if parameter not in owners:
            yield ErrorDetail(
                ("holdout", "params", parameter),
                f"{show(parameter)} is not a parameter of any layer. {suggest(parameter, owners)}",
            )


def _answer_size(config: Config) -> Iterator[ErrorDetail]:
    sizes = {
        name: len(canonical(layer.defaults))
        * sum(len(each.arms) * (1 + MAX_CONTEXTS * bool(each.context)) for each in layer.experiments.values())
        for name, layer in config.layers.items()
    }
    if (total := sum(sizes.values())) > MAX_ANSWER_BYTES:
        yield ErrorDetail(
            ("layers", max(sizes, key=sizes.__getitem__), "defaults"),
            f"repeated in every arm, defaults come to {total >> 20} MiB; the limit is "
            f"{MAX_ANSWER_BYTES >> 20} MiB. Replace large values with names for them.",
        )
