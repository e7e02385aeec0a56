"""A config history of any age: ten layers launch, ramp and edit one experiment after another."""

import random

from evenhand.config.model import Config
from evenhand.versions import edits

LAYERS = 10
METRICS = {f"m{n}": {"count": f"event{n}", "better": "higher"} for n in range(18)}


def config_at(step):
    """Every third step ends a phase and starts the next. One experiment in ten is an interleaving."""
    launched, edit = divmod(step, 3)
    layers = {}
    for number in range(launched, launched + LAYERS):
        layer, rng = number % LAYERS, random.Random(number)
        done = edit if number == launched + LAYERS - 1 else 2
        experiment = {
            "description": "Edited" if done == 2 else "New",
            "traffic": rng.choice([0.2, 0.3, 0.5]) if done else rng.choice([0.01, 0.05, 0.1]),
            "arms": [{"name": "control"}, {"name": "treatment", "params": {f"p{layer}": number}}],
        }
        experiment |= {"guardrails": {"latency_p95": 0.1}} if layer else {"kind": "interleaving"}
        layers[f"layer{layer}"] = {"defaults": {f"p{layer}": 0}, "experiments": {f"e{number:04}": experiment}}
    return {"dimensions": list("abcde"), "metrics": METRICS, "layers": dict(sorted(layers.items()))}


def stepping(step):
    config = Config.model_validate(config_at(step))
    return lambda current: edits.apply(current, config, author="ann", now_ms=1_700_000_000_000 + step * 1000)


def aged_history(versions):
    current = None
    for step in range(versions):
        yield (current := stepping(step)(current))
