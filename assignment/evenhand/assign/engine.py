"""The assignment engine: compiles a config version into lookup tables, and assigns units to arms.

Every possible decision is built in advance, so `decide` needs only two hashes for each layer.
A bandit's are built for each set of weights, when a request first needs them.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import pairwise
from sys import intern
from typing import Any, Literal

import orjson

from evenhand.assign.weights import NO_WEIGHTS, Buckets, Context, PhaseWeights, Weights
from evenhand.bucketing import BUCKETS, arm_limits, arm_salt, draw_salt, holdout_salt, layer_salt, murmur
from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.model import Params
from evenhand.config.targeting import Attributes, Test, compile_rules
from evenhand.errors import NotFound
from evenhand.formatting import show, suggest
from evenhand.protocol import records
from evenhand.versions.model import Phase, Version

Reason = Literal[
    "assigned", "interleave", "override", "no_experiment", "not_targeted", "missing_unit", "halted", "holdout"
]


@dataclass(frozen=True, slots=True)
class Decision:
    """One layer's outcome. Every request that gets it shares the object, so `params` must not be changed."""

    layer: str
    unit_type: str
    reason: Reason
    params: Params
    experiment: str | None = None
    phase: int | None = None
    arm: str | None = None
    rankers: dict[str, Params] | None = None  # each arm's params, if the caller is to run both rankers
    label: str = ""  # "experiment:phase:arm", or empty if the decision is not analysed
    propensity: float | None = None  # the chance that a bandit had of drawing this arm
    logged_propensity: str = ""  # its entry in a record's `propensities`
    json: bytes = field(init=False)  # `"layer":{...}`. Encoding it once saves 5% of an assign request.

    def __post_init__(self) -> None:
        object.__setattr__(self, "json", orjson.dumps({self.layer: self.as_reply()})[1:-1])

    def as_reply(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("experiment", "phase", "arm", "params", "reason")}
        if self.propensity:
            fields["propensity"] = self.propensity
        return fields | {"rankers": self.rankers} if self.rankers else fields


@dataclass(frozen=True, slots=True)
class _RunningPhase:
    tests: tuple[Test, ...]
    salt: bytes
    arm_table: bytes
    arms: list[Decision]


@lru_cache(maxsize=256)
def _arm_table(*limits: int) -> bytes:
    """The arm's index for each bucket. Bisection makes a local client's call 7% slower."""
    return b"".join(bytes([arm]) * (end - start) for arm, (start, end) in enumerate(pairwise((0, *limits))))


class _Draws:
    """A bandit's decisions under one set of weights. Limits and propensities are never read apart."""

    __slots__ = ("arms", "limits")

    def __init__(self, arms: Sequence[Decision], buckets: Buckets) -> None:
        self.limits = arm_limits(buckets)
        shares = [(end - start) / BUCKETS for start, end in pairwise((0, *self.limits))]
        self.arms = [
            replace(arm, propensity=share, logged_propensity=records.propensity(arm.label, share))
            for arm, share in zip(arms, shares, strict=True)
        ]


class Bandit:
    """A running bandit. Its weights are the only part of a snapshot that changes."""

    def __init__(self, phase: Phase, tests: tuple[Test, ...], arms: list[Decision]) -> None:
        self.phase, self.tests, self._arms = phase, tests, arms
        self._context = phase.definition.context
        self.salt = draw_salt(phase.experiment, phase.phase).encode()
        self._weights: PhaseWeights | None = None
        self._tables: tuple[_Draws, dict[Context | str, _Draws | Buckets]] = self._draws((1,) * len(arms)), {}

    def reweigh(self, weights: PhaseWeights | None) -> None:
        if weights and weights != self._weights and weights.fit(self.phase):
            self._weights = weights
            self._tables = (
                self._draws(weights.buckets),
                {each.context: each.buckets for each in weights.contexts},
            )

    def draws(self, attributes: Attributes) -> _Draws:
        overall, by_context = self._tables
        if not by_context:
            return overall
        # A context of one text value is also listed by that value. Spelling it out costs 3% of a request.
        value = attributes.get(self._context[0]) if len(self._context) == 1 else None
        if type(value) is str and type(found := by_context.get(value)) is _Draws:
            return found
        context = tuple(records.dimensions(self._context, attributes))
        if (found := by_context.get(context)) is None:
            return overall
        if not isinstance(found, _Draws):
            found = by_context[context] = self._draws(found)
        if type(value) is str and len(value) <= records.MAX_DIMENSION_CHARACTERS:
            by_context[value] = found
        return found

    def _draws(self, buckets: Buckets) -> _Draws:
        """Weights may be older than a removal. The other arms then share the removed one's in proportion."""
        removed = self.phase.removed_arms
        kept = (0 if arm.arm in removed else count for arm, count in zip(self._arms, buckets, strict=True))
        return _Draws(self._arms, tuple(kept))


class _Layer:
    def __init__(
        self, version: Version, name: str, held_params: Params, tests: dict[bytes, tuple[Test, ...]]
    ) -> None:
        """All layers share `tests`, so equal targeting is one object, which `decide` compares by identity."""
        layer = version.config.layers[name]
        self.unit_type, self.defaults, self._tests = intern(layer.unit_type), layer.defaults, tests
        self.salt = layer_salt(name).encode()
        self._decision = decision = partial(Decision, name, self.unit_type)
        self.missing = decision("missing_unit", layer.defaults)
        self.not_targeted = decision("not_targeted", layer.defaults)
        own = layer.parameters if held_params else ()
        pinned = {key: value for key, value in held_params.items() if key in own}
        self.holdout = decision("holdout", layer.defaults | pinned)
        self.overrides: dict[str, Decision] = {}
        self.bandits: list[Bandit] = []
        self.table: list[_RunningPhase | Bandit | Decision] = [
            decision("no_experiment", layer.defaults)
        ] * BUCKETS
        for experiment, ranges in version.allocations[name].held.items():
            phase = version.latest_phases[experiment]
            owner = self._running(phase) if phase.status == "running" else decision("halted", layer.defaults)
            for start, end in ranges:
                self.table[start:end] = [owner] * (end - start)

    def _running(self, phase: Phase) -> _RunningPhase | Bandit:
        experiment = phase.definition
        params = {arm.name: self.defaults | arm.params for arm in experiment.arms}

        def in_arm(reason: Reason, arm: str, **fields: Any) -> Decision:
            return self._decision(reason, params[arm], phase.experiment, phase.phase, arm, **fields)

        overrides = {unit: arm for unit, arm in experiment.overrides.items() if arm not in phase.removed_arms}
        overridden = {arm: in_arm("override", arm) for arm in set(overrides.values())}
        self.overrides.update((unit, overridden[arm]) for unit, arm in overrides.items())
        kind = kind_of(experiment)
        rankers, assigned = (
            {arm: params[arm] for arm in kind.rankers(experiment)},
            kind.assigned_arms(experiment),
        )
        arms = [
            in_arm(reason, arm, label=phase.label(arm))
            if arm in assigned
            else in_arm(reason, arm, rankers=rankers)
            for reason, arm in kind.served(experiment)
        ]
        if (targeting := canonical(experiment.targeting)) not in self._tests:
            self._tests[targeting] = compile_rules(experiment.targeting)
        if kind.draws_per_request:
            self.bandits.append(Bandit(phase, self._tests[targeting], arms))
            return self.bandits[-1]
        salt = arm_salt(phase.experiment, phase.phase).encode()
        return _RunningPhase(self._tests[targeting], salt, _arm_table(*experiment.arm_limits), arms)


class Snapshot:
    """A compiled config version. Threads can share it."""

    def __init__(self, version: Version, weights: Weights = NO_WEIGHTS) -> None:
        self.version, self.dimensions = version, version.config.dimensions
        holdout = version.holdout
        self.holdout_unit_type = holdout.unit_type if holdout else None
        held_params: Params = {}
        if holdout:
            held, rest = holdout.definition.arms
            self._holdout_salt, self._holdout_limit = holdout_salt(holdout.experiment).encode(), held.weight
            self._held_label, self._rest_label = holdout.label(held.name), holdout.label(rest.name)
            held_params = held.params
        tests: dict[bytes, tuple[Test, ...]] = {}
        self._layers = {name: _Layer(version, name, held_params, tests) for name in version.config.layers}
        self._every_layer = list(self._layers.values())
        self.bandits = {each.phase.experiment: each for layer in self._every_layer for each in layer.bandits}
        self.reweigh(weights)

    def reweigh(self, weights: Weights) -> None:
        """A bandit that `weights` lacks keeps those that it has."""
        for bandit in self.bandits.values():
            bandit.reweigh(weights.phases.get(bandit.phase.key))

    def decide(
        self,
        units: Mapping[str, str],
        attributes: Attributes,
        layers: Sequence[str] | None = None,
        id: str = "",
    ) -> list[Decision]:
        """A decision for each of `layers`, or for every layer.

        `units` maps unit types to units. Bandits draw by `id`, the request's own.
        """
        chosen = self._every_layer if layers is None else self._named(layers)
        held = self.holdout_unit_type is not None and self.holdout_label(units) is self._held_label
        decisions = []
        unit_type = tests = None
        # This loop inlines `bucket`, and reuses the previous layer's unit and targeting result when they are
        # the same. Calling a function for each layer makes an assign request 9% slower.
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
            elif type(owner := layer.table[murmur(layer.salt + data) % BUCKETS]) is _RunningPhase:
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
            elif type(owner) is Bandit:
                for test in owner.tests:
                    if not test(attributes):
                        decisions.append(layer.not_targeted)
                        break
                else:
                    draws, drawn = owner.draws(attributes), murmur(owner.salt + f"{unit}:{id}".encode())
                    decisions.append(draws.arms[bisect(draws.limits, drawn % BUCKETS)])
            else:
                decisions.append(owner)  # type: ignore[arg-type]
        return decisions

    def holdout_label(self, units: Mapping[str, str]) -> str:
        """The label of the unit's holdout arm, or "" if there is no holdout or no unit of its type."""
        if self.holdout_unit_type is None or not (unit := units.get(self.holdout_unit_type)):
            return ""
        held = murmur(self._holdout_salt + unit.encode()) % BUCKETS < self._holdout_limit
        return self._held_label if held else self._rest_label

    def _named(self, layers: Sequence[str]) -> list[_Layer]:
        try:
            return [self._layers[name] for name in layers]
        except KeyError as error:
            raise NotFound(
                f"{show(error.args[0])} is not a layer. {suggest(error.args[0], self._layers)}"
            ) from None
