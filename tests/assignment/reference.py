"""docs/bucketing.md, followed to the letter, with none of the product's code or libraries."""

from tests.assignment.reference_targeting import passes

MASK = 0xFFFFFFFF


def _rotate(value, bits):
    return (value << bits | value >> (32 - bits)) & MASK


def _scramble(block):
    return _rotate(int.from_bytes(block, "little") * 0xCC9E2D51 & MASK, 15) * 0x1B873593 & MASK


def murmur3(data):
    state, whole = 0, len(data) // 4 * 4
    for start in range(0, whole, 4):
        state = (_rotate(state ^ _scramble(data[start : start + 4]), 13) * 5 + 0xE6546B64) & MASK
    state ^= _scramble(data[whole:]) ^ len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & MASK
    return state ^ state >> 16


def bucket(text):
    return murmur3(text.encode("utf-8")) % 10000


def _pick(position, weights):
    """The arm's index, and the width of its range."""
    ends = [10000 * sum(weights[:count]) // sum(weights) for count in range(len(weights) + 1)]
    index = next(i for i in range(len(weights)) if position < ends[i + 1])
    return index, ends[index + 1] - ends[index]


def arm_index(experiment, phase, unit, weights):
    return _pick(bucket(f"arm:{experiment}:{phase}:{unit}"), weights)[0]


def _spelled(value):
    if isinstance(value, list):
        return ",".join(sorted({_spelled(entry) for entry in value}))
    if isinstance(value, bool):
        return "true" if value else "false"
    return value if isinstance(value, str) else repr(value).removesuffix(".0")


def _bandit_weights(phase, weights, attributes):
    arms = phase["definition"]["arms"]
    own = weights.get("phases", {}).get(f"{phase['experiment']}:{phase['phase']}")
    counts = [1] * len(arms)
    if own and own["started_ms"] == phase["started_ms"]:
        sent = [
            name for name in phase["definition"].get("context", []) if attributes.get(name) not in (None, [])
        ]
        context = [f"{name}={_spelled(attributes[name])[:64]}" for name in sent]
        counts = next((each for each in own["contexts"] if each["context"] == context), own)["buckets"]
    removed = phase.get("removed_arms", {})
    return [0 if arm["name"] in removed else count for arm, count in zip(arms, counts, strict=True)]


def decide(snapshot, layer_name, request, weights=None):
    """One layer of the answer to an assign request, from the bodies of /v1/snapshot and /v1/weights."""
    layer, holdout = snapshot["config"]["layers"][layer_name], snapshot["config"]["holdout"]
    phases = {phase["experiment"]: phase for phase in snapshot["phases"]}
    units, attributes = request["units"], request.get("attributes", {})
    unit, defaults = units.get(layer["unit_type"]), layer["defaults"]

    def outside(reason, params=defaults):
        return {"experiment": None, "phase": None, "arm": None, "params": params, "reason": reason}

    def inside(reason, phase, arm):
        names = {"experiment": phase["experiment"], "phase": phase["phase"], "arm": arm["name"]}
        return names | {"params": defaults | arm["params"], "reason": reason}

    for phase in phases.values():
        if phase["layer"] == layer_name and phase["status"] == "running":
            name = phase["definition"]["overrides"].get(unit)
            if name is not None and name not in phase.get("removed_arms", {}):
                [arm] = [arm for arm in phase["definition"]["arms"] if arm["name"] == name]
                return inside("override", phase, arm)
    if holdout and phases[holdout["name"]]["status"] == "running" and holdout["unit_type"] in units:
        position = bucket(f"holdout:{holdout['name']}:{units[holdout['unit_type']]}")
        if position < int(holdout["traffic"] * 10000 + 0.000001):
            arms = [arm for experiment in layer["experiments"].values() for arm in experiment["arms"]]
            own = set(defaults).union(*(arm["params"] for arm in arms))
            return outside("holdout", defaults | {k: v for k, v in holdout["params"].items() if k in own})
    if unit is None:
        return outside("missing_unit")
    position, held = bucket(f"layer:{layer_name}:{unit}"), snapshot["allocations"][layer_name]["held"]
    owners = [name for name, ranges in held.items() if any(start <= position < end for start, end in ranges)]
    if not owners:
        return outside("no_experiment")
    phase = phases[owners[0]]
    if phase["status"] == "halted":
        return outside("halted")
    definition, key = phase["definition"], f"{phase['experiment']}:{phase['phase']}"
    if not all(passes(rule, attributes.get(name)) for name, rule in definition["targeting"].items()):
        return outside("not_targeted")
    arms = definition["arms"]
    if definition["kind"] == "interleaving":
        rankers = {arm["name"]: defaults | arm["params"] for arm in arms}
        return inside("interleave", phase, arms[0]) | {"rankers": rankers}
    if definition["kind"] == "bandit":
        position = bucket(f"draw:{key}:{unit}:{request['id']}")
        index, width = _pick(position, _bandit_weights(phase, weights or {}, attributes))
        return inside("assigned", phase, arms[index]) | {"propensity": width / 10000}
    index = arm_index(phase["experiment"], phase["phase"], unit, [arm["weight"] for arm in arms])
    return inside("assigned", phase, arms[index])
