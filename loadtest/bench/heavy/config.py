"""The heavy config, of 10 layers, 20 metrics and 5 dimensions, and a history of edits that leads to it."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from evenhand.config.loading import ConfigFile, from_tree
from evenhand.versions.apply_file import apply_file
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from loadtest.bench.rig import LAYERS

DAY_MS = 86_400_000
OLDEST_RUNNING_MS = 14 * DAY_MS
ARMS = ("control", "treatment")
DIMENSIONS = {"country": 40, "platform": 4, "build": 25, "plan": 3, "channel": 8}
"""With the number of values of each."""
METRICS = {
    "errors": {"ratio": ["error", "exposure"], "better": "lower"},
    "revenue": {"sum": "purchase"},
    "capped_revenue": {"sum": "purchase", "cap": 500},
    "first_day_revenue": {"sum": "purchase", "window": {"to": "1d"}},
    "orders": {"count": "purchase"},
    "buyers": {"any": "purchase"},
    "checkout_rate": {"ratio": ["purchase", "cart"]},
    "cart_rate": {"ratio": ["cart", "click"]},
    "carts": {"count": "cart"},
    "clicks": {"count": "click"},
    "clickers": {"any": "click"},
    "returned": {"any": "exposure", "window": {"from": "1d", "to": "7d"}},
    "views": {"count": "view"},
    "likes": {"count": "like"},
    "like_rate": {"ratio": ["like", "exposure"]},
    "sharers": {"any": "share"},
    "dwell": {"sum": "dwell"},
    "dwell_p50": {"quantile": 0.5, "of": "dwell"},
}
"""The built-in `ctr` and `latency_p95` make twenty."""


class Run(NamedTuple):
    """An experiment that has all of its layer's traffic until the next one starts."""

    name: str
    layer: int
    started_ms: int
    ended_ms: int | None

    def label(self, arm: str) -> str:
        return f"{self.name}:1:{arm}"


def running_name(layer: int) -> str:
    return f"exp-{layer}"


def schedule(start_ms: int, end_ms: int, ended_phases: int) -> list[list[Run]]:
    """Each layer's runs, in order. Where some have ended, the running ones are up to two weeks old."""
    layers = []
    for layer in range(LAYERS):
        ended = len(range(layer, ended_phases, LAYERS))
        last_ms = end_ms - OLDEST_RUNNING_MS * (LAYERS - layer) // LAYERS if ended else start_ms
        starts_ms = [start_ms + (last_ms - start_ms) * number // ended for number in range(ended)]
        ends_ms = [*starts_ms[1:], last_ms]
        runs = [Run(f"old-{layer}-{n}", layer, starts_ms[n], ends_ms[n]) for n in range(ended)]
        layers.append([*runs, Run(running_name(layer), layer, last_ms, None)])
    return layers


def experiment(**fields: Any) -> dict[str, Any]:
    guardrails = {"latency_p95": 0.1, "errors": {"margin": 0.5, "halt_only": True}}
    return {"traffic": 1, "arms": [{"name": arm} for arm in ARMS], "guardrails": guardrails} | fields


def heavy_config() -> dict[str, Any]:
    """As it stands at the end of any schedule."""
    return _config([(running_name(layer), {}) for layer in range(LAYERS)])


def write_history(settings: Settings, layers: list[list[Run]]) -> int:
    """Commits a version for each launch, and two edits for each run that ends. Returns their number."""
    state = [(runs[0].name, {}) for runs in layers]
    edits = sorted(edit for runs in layers for edit in _edits(runs))
    with closing(open_store(settings)) as store:
        sync = ConfigSync(settings, store)

        def commit(time_ms: int) -> int:
            file = ConfigFile(from_tree(_config(state)))
            return sync.commit(
                lambda current: apply_file(current, file, sync.history, author="ci", now_ms=time_ms).version
            ).version

        versions = commit(layers[0][0].started_ms)
        for time_ms, layer, name, fields in edits:
            state[layer] = name, fields
            versions = commit(time_ms)
    return versions


def _edits(runs: list[Run]) -> Iterator[tuple[int, int, str, dict[str, str]]]:
    for number, run in enumerate(runs):
        if number:
            yield run.started_ms, run.layer, run.name, {}
        if run.ended_ms:
            third_ms = (run.ended_ms - run.started_ms) // 3
            described = {"description": f"A new model for layer {run.layer}"}
            yield run.started_ms + third_ms, run.layer, run.name, described
            yield run.ended_ms - third_ms, run.layer, run.name, described | {"min_duration": "2d"}


def _config(experiments: list[tuple[str, dict[str, str]]]) -> dict[str, Any]:
    layers = {}
    for layer, (name, fields) in enumerate(experiments):
        arms = [{"name": ARMS[0]}, {"name": ARMS[1], "params": {f"model-{layer}": name}}]
        layers[f"layer-{layer}"] = {
            "defaults": {f"model-{layer}": "current"},
            "experiments": {name: experiment(arms=arms, **fields)},
        }
    return {"dimensions": list(DIMENSIONS), "metrics": dict(METRICS), "layers": layers}
