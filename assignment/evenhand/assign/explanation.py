"""Explains an assignment: takes the engine's own decision, and describes each step that led to it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

from evenhand.assign.engine import Decision, Snapshot
from evenhand.bucketing import arm_salt, bucket, draw_salt, holdout_salt, layer_salt
from evenhand.config.fields import OMITTED_IF_EMPTY, Model
from evenhand.config.model import Params
from evenhand.config.targeting import Attributes, compile_rules
from evenhand.formatting import exact_percent, show
from evenhand.versions.model import Phase, Version


class LayerExplanation(Model):
    experiment: str | None
    phase: int | None
    arm: str | None
    params: Params
    reason: str
    rankers: Annotated[dict[str, Params] | None, OMITTED_IF_EMPTY] = None
    propensity: Annotated[float | None, OMITTED_IF_EMPTY] = None
    steps: list[str]


class Explanation(Model):
    config_version: int
    layers: dict[str, LayerExplanation]


def explain(
    snapshot: Snapshot,
    units: Mapping[str, str],
    attributes: Attributes,
    layers: Sequence[str] | None = None,
    id: str | None = None,
) -> Explanation:
    """What `Snapshot.decide` answers, with the steps that lead there."""
    version = snapshot.version
    explained = {
        each.layer: LayerExplanation(
            **each.as_reply(),
            steps=[*_steps(version, each, units, attributes), *_draw(snapshot, each, units, attributes, id)],
        )
        for each in snapshot.decide(units, attributes, layers, id or "")
    }
    return Explanation(config_version=version.version, layers=explained)


def _steps(
    version: Version, decision: Decision, units: Mapping[str, str], attributes: Attributes
) -> Iterator[str]:
    unit = units.get(decision.unit_type, "")
    if decision.reason == "override":
        yield f"{decision.experiment} overrides {show(unit)} to {decision.arm}: served, but never analysed."
        return
    if (holdout := version.holdout) and holdout.unit_type in units:
        side = "inside" if decision.reason == "holdout" else "outside"
        hashed = _hashed(holdout_salt(holdout.experiment) + units[holdout.unit_type])
        yield f"{hashed}, {side} the holdout's [0, {holdout.definition.arms[0].weight})."
    if decision.reason == "missing_unit":
        yield f"The layer randomises by {decision.unit_type}, and no such unit was sent."
    elif decision.reason != "holdout":
        yield from _layer_steps(version, decision, unit, attributes)


def _layer_steps(version: Version, decision: Decision, unit: str, attributes: Attributes) -> Iterator[str]:
    text = layer_salt(decision.layer) + unit
    position = bucket(text)
    for name, ranges in version.allocations[decision.layer].held.items():
        for start, end in ranges:
            if start <= position < end:
                yield f"{_hashed(text)}, inside {name}'s [{start}, {end})."
                yield from _phase_steps(version.latest_phases[name], decision, unit, attributes)
                return
    for name, ranges in version.allocations[decision.layer].reserved.items():
        if any(start <= position < end for start, end in ranges):
            yield f"{_hashed(text)}, which is reserved for a later step of {name}'s ramp."
            return
    yield f"{_hashed(text)}, which no experiment holds."


def _phase_steps(phase: Phase, decision: Decision, unit: str, attributes: Attributes) -> Iterator[str]:
    if decision.reason == "halted":
        why = f" ({phase.halt.reason})" if phase.halt and phase.halt.reason else ""
        yield f"Phase {phase.phase} was halted{why}, so the defaults are served."
        return
    experiment = phase.definition
    rules = experiment.model_dump(include={"targeting"}, exclude_none=True)["targeting"]
    for (name, rule), test in zip(rules.items(), compile_rules(experiment.targeting), strict=True):
        value = "missing" if attributes.get(name) is None else show(attributes[name])
        yield f"{name} is {value}, which {'passes' if test(attributes) else 'fails'} the rule {show(rule)}."
    if decision.rankers:
        yield (
            f"{phase.experiment} is an interleaving: run {' and '.join(decision.rankers)}, and merge their "
            f"lists. A caller that does not serves {decision.arm}, and is not analysed."
        )
    elif decision.arm is not None and not decision.propensity:
        index, limits = [arm.name for arm in experiment.arms].index(decision.arm), [0, *experiment.arm_limits]
        hashed = _hashed(arm_salt(phase.experiment, phase.phase) + unit)
        yield f"{hashed}, inside {decision.arm}'s [{limits[index]}, {limits[index + 1]})."


def _draw(
    snapshot: Snapshot, decision: Decision, units: Mapping[str, str], attributes: Attributes, id: str | None
) -> Iterator[str]:
    if not (decision.propensity and decision.experiment):
        return
    bandit = snapshot.bandits[decision.experiment]
    phase, draws = bandit.phase, bandit.draws(attributes)
    chances = ", ".join(
        f"{each.arm} {exact_percent(each.propensity)}" for each in draws.arms if each.propensity
    )
    yield f"{phase.experiment} is a bandit, so each request draws an arm. The chances are now {chances}."
    if id is None:
        yield f"The draw is by the request's id, and none was given, so {decision.arm} is only an example."
    else:
        hashed = _hashed(f"{draw_salt(phase.experiment, phase.phase)}{units[decision.unit_type]}:{id}")
        index, limits = [each.arm for each in draws.arms].index(decision.arm), [0, *draws.limits]
        yield f"{hashed}, inside {decision.arm}'s [{limits[index]}, {limits[index + 1]})."


def _hashed(text: str) -> str:
    return f"bucket({show(text)}) is {bucket(text)}"
