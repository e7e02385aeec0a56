"""How long Chromium takes to load the dashboard's pages, with 200 running experiments or 1,000 past ones."""

import json
import shutil
from collections.abc import Callable, Iterator
from statistics import median

from loadtest.bench.rig import Bench, Row, WrongAnswer, request_for, ten_layers
from tests.support.browser import chromium, sign_in
from tests.support.evenhand import Server
from tests.support.waiting import eventually

EXPERIMENTS_A_LAYER = 20
UNITS = 20_000
VERSIONS = 12
TARGET_MS = 300
PAGES = {
    "overview": ("/", "tbody tr", 200),
    "an experiment, by country": ("/experiments/exp-0-0?by=country", "#breakdown .metric", 1),
    "config history": ("/history", ".versions li", 10),
    "a version that adds 150 experiments": ("/history/2", "ins:has-text('arms:')", 150),
}
PAST = 1000
PAST_PAGES = {
    "overview": ("/", "tbody tr", 20),
    "a search that finds all": ("/experiments?search=ranker+lift", ".found li", 50),
    "a search by words, owner and tag": (
        "/experiments?search=ranker&owner=owner-7&tag=tag-3",
        ".found li",
        5,
    ),
}
_LOADED_MS = (
    """() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""
)


def measure(bench: Bench) -> Iterator[Row]:
    if not (path := shutil.which("chromium")):
        yield Row("Dashboard", "skipped: install Chromium")
        return
    bench.say("dashboard")
    yield from _pages(bench, path, "200 experiments", _populate, PAGES)
    yield from _pages(bench, path, f"{PAST:,} past experiments", _populate_past, PAST_PAGES)


def _pages(
    bench: Bench,
    path: str,
    label: str,
    populate: Callable[[Server], None],
    pages: dict[str, tuple[str, str, int]],
) -> Iterator[Row]:
    with bench.evenhand() as server, chromium(path) as browser:
        populate(server)
        page = browser.new_page()
        sign_in(page, server.admin)
        for name, (address, selector, count) in pages.items():
            times_ms = []
            for _ in range(3 * bench.rounds):
                page.goto(server.url + address)
                times_ms.append(page.evaluate(_LOADED_MS))
            if (found := page.locator(selector).count()) != count:
                raise WrongAnswer(f"{address} has {found} of {selector}, not {count}")
            typical = median(times_ms)
            measured = f"Dashboard with {label}, until painted: {name}"
            yield Row(measured, f"{typical:.0f} ms", f"{TARGET_MS} ms", typical <= TARGET_MS)


def _populate_past(server: Server) -> None:
    """Each runs, and is then stopped with a conclusion. They stay in the config, which costs the most."""
    for ending in ({}, {"status": "stopped", "conclusion": "The new ranker gave no lift on clicks. " * 8}):
        layers: dict[str, dict[str, dict[str, object]]] = {
            f"layer-{n}": {"experiments": {}} for n in range(10)
        }
        for number in range(PAST):
            layers[f"layer-{number % 10}"]["experiments"][f"past-{number}"] = ending | {
                "hypothesis": "A fresher ranker finds items that people click more. " * 3,
                "owner": f"owner-{number % 40}",
                "tags": [f"tag-{number // 200}", "ranking"],
                "traffic": 0.01,
                "arms": [{"name": "control"}, {"name": "treatment"}],
                "guardrails": {"latency_p95": 0.1},
            }
        server.apply(json.dumps({"layers": layers}))

    def all_judged() -> bool:
        listed = server.admin.get("/v1/experiments").json()["experiments"]
        return all(each["results"] and each["results"]["decision"] == "inconclusive" for each in listed)

    eventually(all_judged, timeout_s=1800, interval_s=5)


def _populate(server: Server) -> None:
    config = ten_layers()
    for number, layer in enumerate(config["layers"].values()):
        experiment = layer["experiments"][f"exp-{number}-0"] | {
            "traffic": 1 / EXPERIMENTS_A_LAYER,
            "phase": 2,
        }
        layer["experiments"] = {f"exp-{number}-{each}": experiment for each in range(EXPERIMENTS_A_LAYER)}
    for number in range(VERSIONS):
        config["layers"]["layer-0"]["defaults"]["release"] = number
        server.apply(json.dumps(config))
    for start in range(0, UNITS, 2_000):
        units = [f"u{number}" for number in range(start, start + 2_000)]
        events = [{"type": "click", "unit": unit} for unit in units[::4]]
        events += [{"type": "latency", "unit": unit, "value": 20 + n % 90} for n, unit in enumerate(units)]
        server.client.post(
            "/v1/assign/batch", json={"requests": [*map(request_for, units)]}
        ).raise_for_status()
        server.client.post("/v1/events", json={"events": events}).raise_for_status()

    def all_counted() -> bool:
        listed = server.admin.get("/v1/experiments").json()["experiments"]
        return sum(each["results"]["units"] for each in listed if each["results"]) == 10 * UNITS

    eventually(all_counted, timeout_s=180, interval_s=1)
