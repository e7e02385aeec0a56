"""Deciding: a version compiled into tables, so that a decision is two hashes and some look-ups.

Every possible answer is built here once. `decide` only chooses among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from sys import intern
from typing import Literal

import orjson

from evenhand.bucketing import BUCKETS, arm_salt, holdout_salt, layer_salt, murmur
from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.model import Arm, Experiment, Params
from evenhand.config.targeting import Attributes, Test, compile_rules
from evenhand.errors import NotFound
from evenhand.formatting import show, suggest
from evenhand.versions.model import Phase, Version

Reason = Literal[
    "assigned", "interleave", "override", "no_experiment", "not_targeted", "missing_unit", "halted", "holdout"
]


@dataclass(frozen=True, slots=True)
class Decision:
    """Shared by every request that gets it, so `params` must not be changed."""

    layer: str
    unit_type: str
    experiment: str | None
    phase: int | None
    arm: str | None
    params: Params
    reason: Reason
    json: bytes  # `"layer":{...}`, ready to join with commas
    label: bytes  # `"experiment:phase:arm"` with its quotes; empty unless the decision is analysed
    rankers: dict[str, Params] | None = None  # each arm's params, where the caller is to run both


@dataclass(frozen=True, slots=True)
class _Running:
    tests: tuple[Test, ...]
    salt: bytes
    arm_table: bytes  # the arm's index, by bucket
    arms: list[Decision]


@dataclass
class _Shared:
    """One object for each distinct value, which saves memory and lets `decide` compare by identity."""

    _tests: dict[bytes, tuple[Test, ...]] = field(default_factory=dict)
    _arm_tables: dict[tuple[int, ...], bytes] = field(default_factory=dict)

    def tests(self, experiment: Experiment) -> tuple[Test, ...]:
        if (key := canonical(experiment.targeting)) not in self._tests:
            self._tests[key] = compile_rules(experiment.targeting)
        return self._tests[key]

    def arm_table(self, experiment: Experiment) -> bytes:
        if (limits := tuple(experiment.arm_limits)) not in self._arm_tables:
            spans = enumerate(pairwise((0, *limits)))
            self._arm_tables[limits] = b"".join(
                bytes([index]) * (end - start) for index, (start, end) in spans
            )
        return self._arm_tables[limits]


class _Layer:
    def __init__(self, version: Version, name: str, held_params: Params, shared: _Shared) -> None:
        layer = version.config.layers[name]
        self.name, self.unit_type, self.defaults = name, intern(layer.unit_type), layer.defaults
        self.salt = layer_salt(name).encode()
        self.missing = self._outside("missing_unit", layer.defaults)
        self.not_targeted = self._outside("not_targeted", layer.defaults)
        own = layer.parameters if held_params else ()
        pinned = {key: value for key, value in held_params.items() if key in own}
        self.holdout = self._outside("holdout", layer.defaults | pinned)
        self.overrides: dict[str, Decision] = {}
        self.table: list[_Running | Decision] = [self._outside("no_experiment", layer.defaults)] * BUCKETS
        halted = self._outside("halted", layer.defaults)
        for experiment, ranges in version.allocations[name].held.items():
            phase = version.latest_phases[experiment]
            owner = self._running(phase, shared) if phase.status == "running" else halted
            for start, end in ranges:
                self.table[start:end] = [owner] * (end - start)

    def _running(self, phase: Phase, shared: _Shared) -> _Running:
        experiment = phase.definition
        used = set(experiment.overrides.values())
        forced = {
            arm.name: self._inside("override", phase, arm) for arm in experiment.arms if arm.name in used
        }
        self.overrides.update((unit, forced[arm]) for unit, arm in experiment.overrides.items())
        return _Running(
            tests=shared.tests(experiment),
            salt=arm_salt(phase.experiment, phase.phase).encode(),
            arm_table=shared.arm_table(experiment),
            arms=[self._interleaved(phase)] * 2
            if kind_of(experiment).merges_rankings
            else [self._inside("assigned", phase, arm) for arm in experiment.arms],
        )

    def _interleaved(self, phase: Phase) -> Decision:
        """A caller that does not interleave serves the control, and is not analysed: there is no label."""
        rankers = {arm.name: self.defaults | arm.params for arm in phase.definition.arms}
        control = phase.definition.arms[0].name
        return self._decision(
            phase.experiment, phase.phase, control, rankers[control], "interleave", b"", rankers
        )

    def _inside(self, reason: Reason, phase: Phase, arm: Arm) -> Decision:
        label = orjson.dumps(phase.label(arm.name)) if reason == "assigned" else b""
        return self._decision(
            phase.experiment, phase.phase, arm.name, self.defaults | arm.params, reason, label
        )

    def _outside(self, reason: Reason, params: Params) -> Decision:
        return self._decision(None, None, None, params, reason, b"")

    def _decision(
        self,
        experiment: str | None,
        phase: int | None,
        arm: str | None,
        params: Params,
        reason: Reason,
        label: bytes,
        rankers: dict[str, Params] | None = None,
    ) -> Decision:
        answer = {"experiment": experiment, "phase": phase, "arm": arm, "params": params, "reason": reason}
        json = orjson.dumps({self.name: answer | {"rankers": rankers} if rankers else answer})[1:-1]
        return Decision(
            self.name, self.unit_type, experiment, phase, arm, params, reason, json, label, rankers
        )


class Snapshot:
    """Immutable, and so safe to share between threads. A new version gets a new snapshot."""

    def __init__(self, version: Version) -> None:
        self.version = version
        holdout = version.holdout
        self.holdout_unit_type = holdout.unit_type if holdout else None
        held_params: Params = {}
        if holdout:
            held, rest = holdout.definition.arms
            self._holdout_salt, self._holdout_limit = holdout_salt(holdout.experiment).encode(), held.weight
            self._held_label, self._rest_label = (
                orjson.dumps(holdout.label(arm.name)) for arm in (held, rest)
            )
            held_params = held.params
        shared = _Shared()
        self._layers = {name: _Layer(version, name, held_params, shared) for name in version.config.layers}
        self._every_layer = list(self._layers.values())

    def decide(
        self, units: Mapping[str, str], attributes: Attributes, layers: Sequence[str] | None = None
    ) -> list[Decision]:
        """A decision for each of `layers`, or for every layer. `units` maps unit types to units."""
        chosen = self._every_layer if layers is None else self._named(layers)
        held = self.holdout_unit_type is not None and self.holdout_label(units) is self._held_label
        decisions = []
        unit_type = tests = None
        # One flat loop, with `bucket` written out, as calls would be most of its cost. What the previous
        # layer found about the same unit type, or the same targeting, is not worked out again.
        for layer in chosen:
            if layer.unit_type is not unit_type:
                unit_type = layer.unit_type
                unit = units.get(unit_type, "")
                data = unit.encode()
            if unit in layer.overrides:
                decisions.append(layer.overrides[unit])
            elif held:
                decisions.append(layer.holdout)
            elif not unit:
                decisions.append(layer.missing)
            elif type(owner := layer.table[murmur(layer.salt + data) % BUCKETS]) is _Running:
                if owner.tests is not tests:
                    tests, targeted = owner.tests, True
                    for test in tests:
                        if not test(attributes):
                            targeted = False
                            break
                if targeted:
                    decisions.append(owner.arms[owner.arm_table[murmur(owner.salt + data) % BUCKETS]])
                else:
                    decisions.append(layer.not_targeted)
            else:
                decisions.append(owner)  # type: ignore[arg-type]
        return decisions

    def holdout_label(self, units: Mapping[str, str]) -> bytes:
        """The holdout arm's label, for the exposure of `holdout_unit_type`. Empty if there is none."""
        if self.holdout_unit_type is None or not (unit := units.get(self.holdout_unit_type)):
            return b""
        held = murmur(self._holdout_salt + unit.encode()) % BUCKETS < self._holdout_limit
        return self._held_label if held else self._rest_label

    def _named(self, layers: Sequence[str]) -> list[_Layer]:
        try:
            return [self._layers[name] for name in layers]
        except KeyError as error:
            raise NotFound(
                f"{show(error.args[0])} is not a layer. {suggest(error.args[0], self._layers)}"
            ) from None
