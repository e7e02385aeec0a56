"""docs/bucketing.md, followed to the letter, with none of the product's code or libraries."""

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


def arm_index(experiment, phase, unit, weights):
    position = bucket(f"arm:{experiment}:{phase}:{unit}")
    return next(i for i in range(len(weights)) if position < 10000 * sum(weights[: i + 1]) // sum(weights))


def decide(config, layer_name, units):
    """(reason, experiment, arm), for a config as the server shows it, with no targeting."""
    layer, holdout = config["layers"][layer_name], config.get("holdout")
    unit = units.get(layer["unit_type"])
    for name, experiment in layer["experiments"].items():
        if unit in experiment["overrides"]:
            return "override", name, experiment["overrides"][unit]
    if holdout and holdout["unit_type"] in units:
        position = bucket(f"holdout:{holdout['name']}:{units[holdout['unit_type']]}")
        if position < int(holdout["traffic"] * 10000 + 0.000001):
            return "holdout", None, None
    if unit is None:
        return "missing_unit", None, None
    for name, experiment in layer["experiments"].items():
        if any(start <= bucket(f"layer:{layer_name}:{unit}") < end for start, end in experiment["buckets"]):
            weights = [arm["weight"] for arm in experiment["arms"]]
            index = arm_index(name, experiment["phase"], unit, weights)
            return "assigned", name, experiment["arms"][index]["name"]
    return "no_experiment", None, None
