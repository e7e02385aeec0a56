"""Ramp and ship: the two steps of a launch, as pure edits of the applied config.

Both go through `edits.apply`, so they are refused wherever the same change in a file would be.
"""

import re
from collections.abc import Callable

from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.loading import from_tree
from evenhand.config.model import Params
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.formatting import show, suggest
from evenhand.versions import edits
from evenhand.versions.model import Phase, Version
from evenhand.versions.plan import Plan, plan

SHIPPED = ": shipped arm "
"""Marks a ship's note. In format 1, nothing else distinguishes a ship from another apply."""
SHIP_NOTE = re.compile(rf"([\w.-]+){SHIPPED}([\w.-]+)(?:;|$)")
"""Matches a ship's note, and gives the experiment and the arm."""
Versions = Callable[[int], Version]
"""Gives an earlier version by its number."""


def ramp(current: Version, experiment: str, traffic: float, *, author: str, now_ms: int) -> Version:
    """Gives a running experiment a larger share of its layer."""
    phase = _phase_in_layer(current, experiment)
    if phase.status != "running":
        raise UnsafeEdit.of(f"{experiment} is {phase.status}. Restart it to give it traffic.")
    file = current.config.model_dump()
    file["layers"][phase.layer]["experiments"][experiment]["traffic"] = traffic
    return edits.apply(current, from_tree(file), author=author, now_ms=now_ms)


def ship(
    current: Version, experiment: str, arm: str, *, author: str, now_ms: int, versions: Versions | None = None
) -> Version:
    """Makes what an arm served its layer's defaults, and stops the experiment. The holdout keeps its own.

    An arm also served the defaults of the params that only other arms set. Once the phase has ended, those
    can change, as by an earlier ship, so they are read from `versions`.
    """
    phase = _phase_in_layer(current, experiment)
    if reason := kind_of(phase.definition).why_not_shippable:
        raise UnsafeEdit.of(f"{experiment} {reason}")
    arms = {each.name: each.params for each in phase.definition.arms}
    if arm not in arms:
        raise InvalidConfig.of(f"{show(arm)} is not an arm of {experiment}. {suggest(arm, arms)}")
    file = current.config.model_dump()
    layer = file["layers"][phase.layer]
    ran = versions(phase.changes[0].version) if versions and phase.status != "running" else current
    served, tested = _defaults(ran, phase) | arms[arm], phase.definition.parameters
    defaults = {
        name: value for name, value in layer["defaults"].items() if name in served or name not in tested
    }
    defaults |= {name: served[name] for name in tested if name in served}
    if current.holdout:
        for name, old in layer["defaults"].items():
            if canonical(defaults.get(name, old)) != canonical(old):
                file["holdout"]["params"].setdefault(name, old)
    layer["defaults"] = defaults
    if experiment in layer["experiments"]:
        layer["experiments"][experiment]["status"] = "stopped"
    note = f"{experiment}{SHIPPED}{arm}"
    proposed = edits.apply(current, from_tree(file), author=author, now_ms=now_ms, note=note)
    return edits.record_ship(current, proposed, experiment, arm, author=author, now_ms=now_ms, note=note)


def plan_edit(current: Version, proposed: Version) -> Plan:
    """The plan of one small edit, without the warnings that the config had before it."""
    planned, old = plan(current, proposed), set(plan(current, current).warnings)
    return planned.model_copy(update={"warnings": [each for each in planned.warnings if each not in old]})


def plan_shipping(current: Version, experiment: str, arm: str, versions: Versions | None = None) -> Plan:
    """The plan of a ship, with a warning wherever it reaches units that the experiment did not cover."""
    shipped = ship(current, experiment, arm, author="", now_ms=0, versions=versions)
    planned, phase = plan_edit(current, shipped), current.latest_phases[experiment]
    warnings = list(planned.warnings)
    if removed := phase.removed_arms.get(arm):
        warnings.append(f"{arm} was removed from {experiment} by {removed.author}. {removed.reason}".strip())
    if context := phase.definition.context:
        warnings.append(f"{experiment} chose arms by {', '.join(context)}, but every unit gets the defaults.")
    if targeting := phase.definition.targeting:
        warnings.append(
            f"{experiment} was targeted by {', '.join(targeting)}, but defaults reach every unit."
        )
    if current.holdout and phase.layer:
        old, new = (each.config.layers[phase.layer].defaults for each in (current, shipped))
        warnings += [
            f"{show(name)} had no default to keep, so held-out units get it too."
            for name in new
            if name not in old and name not in current.holdout.definition.arms[0].params
        ]
    return planned.model_copy(update={"warnings": warnings})


def _defaults(version: Version, phase: Phase) -> Params:
    return version.config.layers[phase.layer or ""].defaults


def _phase_in_layer(current: Version, experiment: str) -> Phase:
    phase = edits.latest_phase(current, experiment)
    if phase.layer is None:
        raise UnsafeEdit.of(f"{experiment} is the holdout, which is not launched. Edit it in the config.")
    if phase.layer not in current.config.layers:
        raise UnsafeEdit.of(
            f"{experiment} ran in layer {phase.layer}, which is gone. Add that to the config."
        )
    return phase
