"""The config's refusals in the forms' words. They are written for a file, with its keys and its shares."""

from evenhand.bucketing import BUCKETS
from evenhand.errors import ErrorDetail, InvalidConfig, UnsafeEdit
from evenhand.formatting import exact_percent
from evenhand.versions.model import Version
from evenhand_service.dashboard.forms import experiment, metric
from evenhand_service.dashboard.forms.fields import InvalidFields

_RESTART = "Undo that, or choose “Restart it with these changes”, which begins again with no data."
# By a phrase of the config's message.
_REPLACEMENTS = {
    "is shorter than min_duration": "it is shorter than the shortest run. Raise it, or lower that.",
    "a guardrail needs a direction": "edit its metric to say whether higher or lower is better.",
    "tolerates losing all of": "tolerating 100% or more would allow losing all of it. Use less than 100.",
    "is not a preference": "use less than 100. For example, 4 means 52% of the clicks against 48%.",
    "is measured for a whole arm, so it cannot": "coverage cannot decide. Choose another metric.",
    "a bandit sets its own weights": "a bandit sets its own weights. Give every arm a weight of 1.",
    "cannot each keep": "the arms' floors come to over 100%. Lower it.",
    "A ramp only rises": "each step must be above the one before, as in 10, 50, 100.",
    "a ramp needs units": "a ramp needs units to judge its first step by. Start above 0, as in 2.",
    "a ship reaches every unit": "a ship would also reach those outside the targeting. Let a person ship it.",
    "nothing chooses among them": "several arms may do no harm. Keep two arms, or let a person ship it.",
    "none here can pass": "with no harm as the goal, add a guardrail that must pass before shipping.",
    "Remove the weights": "an interleaving gives both arms equal parts. Make the weights equal.",
    "both sides are the same": "both sides are the same, so it is always 1. Change one of them.",
    "Make `to` later": "it must end later than it begins.",
    "is not a number, or a date": "a bound is one number, or a date such as 2027-01-31.",
    "`within` is the time": "the time allowed must be more than zero.",
}


def room_for(version: Version, layer: str, name: str) -> float:
    """The most traffic that the experiment can have: its own, its reserve, and what is free."""
    held = version.allocations[layer].taken_by(name) if layer in version.allocations else 0
    return round(version.free_share(layer) + held / BUCKETS, 4)


def reword(error: InvalidConfig, current: Version) -> list[ErrorDetail]:
    """Each detail's path is the name of the field to correct, if there is one."""
    if isinstance(error, InvalidFields):
        return error.details
    reworded = (_reword(detail, current, isinstance(error, UnsafeEdit)) for detail in error.details)
    return list(dict.fromkeys(reworded))


def _reword(detail: ErrorDetail, current: Version, unsafe: bool) -> ErrorDetail:
    message = next((new for old, new in _REPLACEMENTS.items() if old in detail.message), detail.message)
    match detail.path:
        case ("layers", str(layer), "experiments", str(name), "traffic") if unsafe:
            return ErrorDetail(("traffic",), f"Traffic: {_traffic(detail, current, layer, name)}")
        case ("layers", str(layer), "experiments", str(name), "ramp", "to") if unsafe:
            return ErrorDetail(("ramp.to",), f"Ramp, later steps: {_traffic(detail, current, layer, name)}")
        case ("layers", _, "experiments", _, "ramp", str(part), *_):
            return ErrorDetail((f"ramp.{part}",), f"Ramp: {message}")
        case ("layers", _, "experiments", name, *rest):
            key = str(rest[0]) if rest else "layer" if unsafe else "name"
            message = f"this cannot change while {name} runs. {_RESTART}" if unsafe else message
            within = "".join(f", {step + 1 if isinstance(step, int) else step}" for step in rest[1:2])
            return ErrorDetail((key,), f"{experiment.LABELS.get(key, key)}{within}: {message}")
        case ("layers", _, "defaults", param) if unsafe:
            return ErrorDetail(
                ("defaults",),
                f"The default of {param} cannot change while an experiment that sets it is running: "
                f"{', '.join(_setting(current, str(param)))}. Stop that first.",
            )
        case ("layers", _, "defaults", *_):
            return ErrorDetail(("defaults",), f"{experiment.LABELS['defaults']}: {message}")
        case ("metrics", name) if unsafe:
            users = [each.experiment for each in current.running_phases if each.definition.primary == name]
            return ErrorDetail(
                (),
                f"{name} is the primary metric of {', '.join(users)}, so it cannot change while that runs. "
                "Define a new metric, or stop the experiment first.",
            )
        case ("metrics", _, str(key), *_):
            key = {"of": "events", "distinct": "field", "coverage": "field"}.get(key, key)
            key = key if key in metric.LABELS else "events"
            return ErrorDetail((key,), f"{metric.LABELS[key]}: {message}")
    return ErrorDetail((), message if message.endswith(".") else f"{message}.")


def _setting(current: Version, param: str) -> list[str]:
    return [each.experiment for each in current.running_phases if param in each.definition.parameters]


def _traffic(detail: ErrorDetail, current: Version, layer: str, name: str) -> str:
    if "oversubscribes" not in detail.message:
        return (
            f"{name} has {exact_percent(current.latest_phases[name].share)}, and cannot have less while it "
            "runs, since units would drop out. To lower it, choose Edit and restart it, which begins with no "
            "data."
        )
    holders = current.allocations[layer].held if layer in current.allocations else {}
    halted = [each for each in holders if each != name and current.latest_phases[each].status == "halted"]
    hint = f" A halted one keeps its share until it is stopped: {', '.join(halted)}." if halted else ""
    reserved = current.allocations[layer].reserved if layer in current.allocations else {}
    if ramping := [each for each in reserved if each != name]:
        hint += f" A ramp reserves its last step's share from the start: {', '.join(ramping)}."
    room = room_for(current, layer, name)
    advice = f"Use at most {exact_percent(room)}, or stop" if room else "It is full, so stop"
    return f"layer {layer} has no room for that much. {advice} another experiment there.{hint}"
