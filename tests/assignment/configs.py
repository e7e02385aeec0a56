"""Short ways to write configs and to see who gets what."""

from evenhand.assign.engine import Snapshot
from evenhand.config.model import Config
from evenhand.versions import edits

UNITS = [f"u{number}" for number in range(2000)]


def experiment(traffic=0.5, **fields):
    return {"traffic": traffic, "arms": [{"name": "control"}, {"name": "treatment"}]} | fields


def one_layer(defaults=None, **experiments):
    return {"layers": {"ranking": {"defaults": defaults or {}, "experiments": experiments}}}


def apply(current, config, now_ms=1000):
    return edits.apply(current, Config.model_validate(config), author="ada", now_ms=now_ms)


def halt(current, name, **more):
    return edits.halt(current, name, author="bo", reason="slow", now_ms=2000, **more)


def rollback(current, earlier):
    return edits.rollback(current, earlier, author="cy", now_ms=3000)


def decide(version, unit="u1", **attributes):
    return Snapshot(version).decide({"user": unit}, attributes)[0]


def decisions(version, layer="ranking", units=UNITS):
    snapshot = Snapshot(version)
    return {unit: snapshot.decide({"user": unit}, {}, [layer])[0] for unit in units}


def members(version, name, layer="ranking"):
    """Each of the experiment's units, with its arm."""
    return {unit: each.arm for unit, each in decisions(version, layer).items() if each.experiment == name}
