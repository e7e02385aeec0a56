"""A plan in the forms' own words and units: what happens to units, then each field that changes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from evenhand.config.fields import canonical
from evenhand.config.model import Config, Entry, Holdout, Layer, Ramp
from evenhand.formatting import exact_percent
from evenhand.versions.edits import PAUSED, RESUMED
from evenhand.versions.model import Phase, Version
from evenhand.versions.plan import PhasePlan, Plan, describe_ramps
from evenhand_service.dashboard.config_diff import Difference
from evenhand_service.dashboard.forms import metric, rules, values
from evenhand_service.dashboard.forms.experiment import GOALS, KINDS, LABELS

Facts = dict[str, str]
"""Text by label. A field that is not set is left out."""

_KEYS = {
    "Raise `traffic`, the margin or `max_duration`, or see `evenhand size --from-metric`.": (
        "Give it more traffic, a wider margin or a longer run."
    ),
    "its max_duration of": "its longest run of",
    "Raise `traffic`, `mde` or `max_duration`, or see `evenhand size --from-metric`.": (
        "Give it more traffic, a larger smallest effect or a longer run."
    ),
}
_ORDER = ("halt", "stop", "start", "update")


@dataclass(frozen=True)
class Section:
    title: str
    differences: list[Difference]
    is_new: bool


@dataclass(frozen=True)
class Wording:
    steps: list[str]
    """The gravest first."""
    warnings: list[str]
    sections: list[Section]


def word(before: Version, after: Version, plan: Plan) -> Wording:
    phases = sorted(plan.phases, key=lambda each: _ORDER.index(each.action))
    ships = dict(_ships(before, after))
    # The holdout's update is the params that it keeps, which has its own section.
    told = [
        each for each in phases if each.experiment not in ships and (each.layer or each.action != "update")
    ]
    steps = [*ships.values(), *(_step(each, after) for each in told if each.action != "update")]
    steps += () if ships else _new_defaults(before.config, after.config)
    steps += [_step(each, after) for each in told if each.action == "update"]
    steps += _after_the_end(before, after)
    steps += (each.replace("`traffic`", "traffic") for each in describe_ramps(before, after))
    steps += [
        f"Free traffic in layer {each.layer} goes from {exact_percent(each.free_before)} "
        f"to {exact_percent(each.free_after)}."
        for each in plan.layers
        if each.free_before != each.free_after
    ]
    return Wording(steps, list(_warnings(after, plan)), list(_sections(before, after)))


def experiment_facts(entry: Entry) -> Facts:
    experiment, time = entry.definition, values.duration_text
    total = sum(arm.weight for arm in experiment.arms)
    # Any key that has no wording of its own is shown as JSON, so that no plan hides a change.
    facts = {key: value and json.dumps(value) for key, value in experiment.model_dump(mode="json").items()}
    facts |= {key: getattr(experiment, key) for key in ("description", "hypothesis", "conclusion", "owner")}
    facts |= {
        "tags": values.list_text(experiment.tags),
        "kind": KINDS[experiment.kind],
        "traffic": f"{exact_percent(experiment.traffic)} of layer {entry.layer}",
        "arms": "\n".join(
            f"{arm.name} ({arm.weight / total * 100:.4g}%): {_params(arm.params) or 'the defaults'}"
            for arm in experiment.arms
        ),
        "targeting": rules.described(experiment.targeting) or "Everyone",
        "overrides": _params(experiment.overrides),
        "trigger": experiment.trigger,
        "reward": experiment.credited_event if experiment.kind != "ab" else "",
        "every": time(experiment.every),
        "context": ", ".join(experiment.context),
        "floor": experiment.floor and f"{exact_percent(experiment.floor)} for each arm",
        "ramp": experiment.ramp and _ramp(experiment.ramp),
        "goal": GOALS[experiment.goal] if experiment.goal != "improve" else "",
        "primary": experiment.primary if (experiment.kind, experiment.goal) == ("ab", "improve") else "",
        "metrics": "" if experiment.metrics is None else ", ".join(experiment.metrics) or "None",
        "mde": experiment.mde and exact_percent(experiment.mde),
        "min_duration": time(experiment.min_duration),
        "max_duration": time(experiment.max_duration),
        "guardrails": "\n".join(
            f"{name} may get up to {exact_percent(each.margin)} worse" + " (only halts it)" * each.halt_only
            for name, each in experiment.guardrails.items()
        ),
        "warmup": time(experiment.warmup),
        "status": experiment.status.capitalize(),
        "phase": str(experiment.phase),
    }
    return {LABELS.get(key, key): text for key, text in facts.items() if text}


def _ramp(ramp: Ramp) -> str:
    steps = ", ".join(map(exact_percent, ramp.to))
    ending = "it ships, once the verdict is to ship" if ramp.then else "a person ships it"
    return f"To {steps}, with {values.duration_text(ramp.every)} a step. Then {ending}"


def _params(params: Mapping[str, object]) -> str:
    return values.params_text(params).replace("\n", ", ")


def _step(planned: PhasePlan, after: Version) -> str:
    name, was, now = (
        planned.experiment,
        exact_percent(planned.traffic_before),
        exact_percent(planned.traffic_after),
    )
    whom = f"layer {planned.layer}" if planned.layer else "all units"
    if planned.action in ("halt", "stop"):
        verb = "halts" if planned.action == "halt" else "stops"
        fate = "get the defaults" if planned.layer else "can join experiments"
        why = " It cannot go on with the earlier settings." * (after.action == "rollback" and verb == "halts")
        return (
            f"This {verb} {name} at once (traffic {was} → {now}).{why} Its units {fate}, and its results "
            "stay. It cannot be resumed, only restarted with no data."
        )
    if planned.action == "start":
        again = f" Phase {planned.phase} draws units again and begins with no data." * (planned.phase > 1)
        merging = " Your servers must run both rankers and merge them." * (planned.kind == "interleaving")
        drawing = " Your servers must send each reward with its request's id." * (planned.kind == "bandit")
        return f"This starts {name} at once, on {now} of {whom}.{again}{merging}{drawing}"
    for arm, removed in after.latest_phases[name].removed_arms.items():
        if removed.version == after.version:
            return f"This removes {arm} from {name} at once, until a restart. The other arms keep running."
    if planned.summary.startswith(PAUSED):
        return f"{name} stays at {now} until someone resumes its ramp. Its guardrails can still halt it."
    if planned.summary == RESUMED:
        return f"{name} ramps on from {now}. A step that fell due meanwhile is taken at once."
    if was != now:
        return (
            f"This raises the traffic of {name} from {was} to {now}. Units already in it keep their arms. "
            "A ramp cannot be undone: lowering the traffic takes a restart, with no data."
        )
    return f"{name} keeps running, with the same units and results."


def _ships(before: Version, after: Version) -> Iterator[tuple[str, str]]:
    for name, phase in after.latest_phases.items():
        if phase.ship and phase.ship.version == after.version:
            held = ", except those in the holdout" if after.holdout else ""
            step = f"This gives all units of layer {phase.layer} what {phase.ship.arm} got, at once{held}."
            ends = f" {name} ends, and its results stay." * (before.latest_phases[name].status == "running")
            yield name, step + ends


def _new_defaults(old: Config, new: Config) -> Iterator[str]:
    """These reach units even if all that is saved with them is a draft."""
    for name in (name for name in new.layers if name in old.layers):
        was, now = old.layers[name].defaults, new.layers[name].defaults
        changed = [key for key in was if key not in now or canonical(was[key]) != canonical(now[key])]
        if changed:
            yield (
                f"This changes {', '.join(changed)} at once, for every unit of layer {name} "
                "that gets the defaults."
            )


def _after_the_end(before: Version, after: Version) -> Iterator[str]:
    released = _holders(before) - _holders(after)
    for name, earlier in before.latest_phases.items():
        phase = after.phase(name, earlier.phase)
        if earlier.ship and phase and not phase.ship:
            yield f"{name} no longer counts as shipped."
        if earlier.halt and name in released:
            yield f"{name} is halted already. It gives up its traffic, which other experiments can then use."


def _holders(version: Version) -> set[str]:
    return {name for allocation in version.allocations.values() for name in allocation.held}


def _warnings(after: Version, plan: Plan) -> Iterator[str]:
    touched = {each.experiment for each in plan.phases}
    ended = {
        f"{name} stays {phase.status}, although the config says running": name
        for name, phase in after.latest_phases.items()
    }
    for warning in plan.warnings:
        if name := ended.get(warning.partition(". Set `phase")[0]):
            if name not in touched:
                yield f"{name} has ended, and does not start again. Restart it from its page."
            continue
        for key, words in _KEYS.items():
            warning = warning.replace(key, words)
        hint = f" Give it one in the experiment's “{LABELS['defaults']}”, or your code must supply it."
        yield warning + hint * ("which has no default in layer" in warning)
    for each in plan.phases:
        if each.action == "start" and _arms_are_alike(after, after.latest_phases[each.experiment]):
            yield (
                f"All arms of {each.experiment} get the same params, "
                "so they differ only if your code reads the arm's name."
            )


def _arms_are_alike(version: Version, phase: Phase) -> bool:
    if phase.layer is None:
        return False
    defaults = version.config.layers[phase.layer].defaults
    return len({canonical(defaults | arm.params) for arm in phase.definition.arms}) == 1


def _standing(version: Version, entry: Entry) -> Facts:
    """With the status of its latest phase, which the config's own does not override."""
    facts, phase = experiment_facts(entry), version.phase(entry.name)
    if phase is None:
        return facts
    holding = ", and keeps its traffic" * (phase.status == "halted" and entry.definition.status == "running")
    return facts | {LABELS["status"]: "Shipped" if phase.ship else phase.status.capitalize() + holding}


def _sections(before: Version, after: Version) -> Iterator[Section]:
    old, new = before.config, after.config
    layers = ({name: _layer_facts(each) for name, each in config.layers.items()} for config in (old, new))
    yield from _compared("layer", *layers)
    was, now = ({entry.name: entry for entry in config.entries() if entry.layer} for config in (old, new))
    changed = [name for name in was | now if canonical(was.get(name)) != canonical(now.get(name))]
    yield from _compared(
        "experiment",
        {name: _standing(before, was[name]) for name in changed if name in was},
        {name: _standing(after, now[name]) for name in changed if name in now},
    )
    yield from _compared(
        "metric",
        *(
            {name: {"Definition": metric.described(each)} for name, each in config.metrics.items()}
            for config in (old, new)
        ),
    )
    yield from _compared("holdout", *(_holdout_facts(config.holdout) for config in (old, new)))
    yield from _compared("settings", *({"": _settings_facts(config)} for config in (old, new)))


def _compared(noun: str, *both: Mapping[str, Facts]) -> Iterator[Section]:
    old, new = both
    for name in {**old, **new}:
        was, now = old.get(name, {}), new.get(name, {})
        differences = [
            Difference(label, was.get(label), now.get(label))
            for label in was | now
            if was.get(label) != now.get(label)
        ]
        title = f"{'New ' if name not in old else 'Removed ' if name not in new else ''}{noun}"
        if differences:
            yield Section(f"{title.capitalize()} {name}".strip(), differences, name not in old)


def _stated(facts: Iterable[tuple[str, str | None]]) -> Facts:
    return {label: text for label, text in facts if text}


def _layer_facts(layer: Layer) -> Facts:
    defaults = [(f"Default of {name}", values.value_text(value)) for name, value in layer.defaults.items()]
    return _stated([(LABELS["unit_type"], layer.unit_type), ("Owners", ", ".join(layer.owners)), *defaults])


def _holdout_facts(holdout: Holdout | None) -> dict[str, Facts]:
    if holdout is None:
        return {}
    facts = [
        (LABELS[key], str(getattr(holdout, key))) for key in ("description", "unit_type", "primary", "phase")
    ]
    facts += [
        (LABELS["traffic"], exact_percent(holdout.traffic)),
        ("Held-out units keep", _params(holdout.params)),
    ]
    return {holdout.name: _stated(facts)}


def _settings_facts(config: Config) -> Facts:
    return _stated(
        [
            ("Dimensions", ", ".join(config.dimensions)),
            ("Units left out of results", values.list_text(config.exclude_units)),
            ("Events are kept for", values.duration_text(config.retention) or "ever"),
        ]
    )
