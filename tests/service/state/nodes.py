"""Short ways to write configs and to edit them through `ConfigSync`."""

import json

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_service.runtime.clock import now_ms


def config_text(**experiments):
    """One layer. Each keyword is an experiment, and its value the fields that differ from the usual."""
    usual = {"traffic": 0.1, "arms": [{"name": "control"}, {"name": "treatment"}]}
    filled = {name: usual | fields for name, fields in experiments.items()}
    return json.dumps({"layers": {"ranking": {"experiments": filled}}})


def applying(author="ann", **experiments):
    config = load_config(config_text(**experiments))
    return lambda current: edits.apply(current, config, author=author, now_ms=now_ms())


def halting(experiment):
    return lambda current: edits.halt(current, experiment, author="bob", reason="slow", now_ms=now_ms())


def statuses(version):
    return {phase.key: phase.status for phase in version.phases}
