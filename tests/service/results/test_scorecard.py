"""Metrics that only history computes, on a real server: deciding, tried, of a whole arm, and with grace."""

import json
from dataclasses import replace

import pytest

from evenhand_service.results.assembly import assemble
from evenhand_service.results.monitor import Monitor
from evenhand_service.results.queries import Query
from evenhand_service.results.reports import Results
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, encode
from evenhand_service.state.history_status import HEARTBEAT, REQUESTS, SMALL_RECORDS
from tests.service.results.aged import ARMS, DAY_MS, config
from tests.support.evenhand import ADMIN_TOKEN, evenhand
from tests.support.waiting import eventually

SEARCH_CTR = {"ratio": ["click", "exposure"], "where": {"surface": "search"}, "better": "higher"}
METRICS = {
    "search_ctr": SEARCH_CTR,
    "home_clicks": {"count": "click", "where": {"surface": "home"}, "better": "higher"},
    "catalogue": {"coverage": "item", "of": "click"},
    "mrr": {"rank": "mrr", "of": "click"},
    "rr": {"ratio": ["score", "exposure"]},
}


def searches(time_ms, units=400):
    """A quarter of the control clicks its fourth result. Half of the treatment clicks one item at the top."""
    for number in range(units):
        for arm, every, position in zip(ARMS, (4, 2), (4, 1), strict=True):
            unit, item = f"{arm}-{number}", f"i{number}" if arm == "control" else f"i{number % 20}"
            yield (
                "exposure",
                unit,
                time_ms,
                {"arms": [f"trial:1:{arm}"], "properties": '{"surface":"search"}'},
            )
            if number % every == 0:
                properties = f'{{"position":{position},"surface":"search"}}'
                yield "click", unit, time_ms + 1, {"request": "r", "item": item, "properties": properties}
                yield "score", unit, time_ms + 1, {"value": 1 / position}


def test_a_filtered_primary_ships_and_other_metrics_can_be_tried(site):
    site.apply(config(metrics=METRICS, primary="search_ctr"), now_ms() - 60_000)
    site.log([*searches(now_ms() - 50_000), ("click", "control-1", now_ms() - 40_000, {})])
    site.start()
    eventually(lambda: (site.listed()["trial"] or {}).get("decision") == "ship")
    report = site.report()
    values = {name: tuple(each["values"].values()) for name, each in report["metrics"].items()}
    assert (values["search_ctr"], values["mrr"]) == ((0.25, 0.5), (0.0625, 0.5))
    assert (values["catalogue"], values["catalogue:gini"]) == ((100, 10), pytest.approx((1 / 21, 19 / 21)))
    for name in ("catalogue", "catalogue:gini"):
        assert report["metrics"][name]["comparisons"]["treatment"]["outcome"] == "worse"
    notes = " ".join(report["notes"])
    assert "search_ctr is computed from the archive, and so judged at its pace" in notes
    assert "mrr leaves out 1 click event with no `request`" in notes
    assert "rr counts score events, and ignores the values" in notes and report["pending"] == []

    tried = ["rr: {ratio: [{sum: score}, exposure]}", "reach: {coverage: position, of: click}"]
    report = site.report(metric=tried, by="country")
    assert [tuple(report["metrics"][name]["values"].values()) for name in ("rr", "reach")] == [
        (0.0625, 0.5),
        (1, 1),
    ]
    assert report["breakdown"]["segments"]["(none)"]["metrics"]["rr"]["values"]["control"] == 0.0625
    assert "rr counts score" not in " ".join(report["notes"])
    assert site.values("rr") == (0.25, 0.5) and "reach" not in site.report()["metrics"]

    assert list(site.report(by="property:" + "p" * 256)["breakdown"]["segments"]) == ["(none)"]
    refused = site.server.admin.get("/v1/experiments/trial/results", params={"by": "property:" + "é" * 129})
    assert refused.status_code == 422 and "at most 256 bytes, not 258" in refused.text

    options = ("--url", site.server.url, "--metric", "top: {rank: precision@1, of: click}", "--json")
    printed = evenhand("results", "trial", *options, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
    assert json.loads(printed.stdout)["metrics"]["top"]["values"] == {"control": 0, "treatment": 0.5}
    for text, cause in {
        "click": "is not a name and a metric",
        "m: {summ: click}": "m.summ",
        "m: {ratio: [x, x]}": "always 1",
        "m: {sum: [": "not valid",
        "search_ctr: {any: click}": "decides trial's verdict",
        "m: {sum: " + "x" * 9000 + "}": "limit is 8,192",
    }.items():
        refused = site.server.admin.get("/v1/experiments/trial/results", params={"metric": text})
        assert refused.status_code == 422 and cause in refused.json()["detail"], refused.text


def aged(inputs, topic, age_ms):
    """The topic's answer is this old, and events have come since."""
    own = inputs.others[topic]
    part = own.part.model_copy(update={"as_of_ms": now_ms() - age_ms, "positions": (0, 0)})
    answer = own.answer.model_copy(update={"parts": (part,)})
    return replace(inputs, others=inputs.others | {topic: own._replace(answer=answer)})


def test_old_figures_from_history_say_so_and_do_not_ship(site):
    site.apply(config(metrics=METRICS, guardrails={"search_ctr": 0.1}), now_ms() - 3_600_000)
    site.log(searches(now_ms() - 3_500_000))
    site.start()
    assert (
        "history_process"
        not in eventually(
            lambda: (
                (found := site.report())["verdict"]["decision"] == "ship" and not found["pending"] and found
            )
        )["health"]
    )
    version = site.config_sync.refresh()
    inputs = Results(site.store, site.config_sync.partitions).inputs(Query(version, version.phase("trial")))
    assert site.server.stop() == 0

    def report(inputs, **heartbeat):
        beat = inputs.heartbeat.model_copy(update={"time_ms": now_ms()} | heartbeat)
        return assemble(replace(inputs, heartbeat=beat), inputs.heartbeat.time_ms)

    assert report(aged(inputs, "deciding", 240_000)).verdict.decision == "ship"
    old = aged(inputs, "deciding", 1_200_000)
    verdict = report(old).verdict
    assert verdict.decision == "keep_running" and "metrics from the archive are 20 min" in verdict.reason
    for heartbeat, cause in (({"time_ms": 0}, "not answering"), ({"failing": ("trial:1/trend",)}, "failed")):
        check = report(inputs, **heartbeat).health["history_process"]
        assert (check.status, check.delays) == ("warn", []) and cause in check.detail
    assert "history_process" not in report(inputs, failing=("other:1",)).health
    coverage_ms = 1000 * report(aged(inputs, "catalogue", 600_000)).exploratory_as_of.timestamp()
    assert now_ms() - coverage_ms >= 600_000

    # A large archive's deciding metrics wait their turn, until they are too old to ship on.
    large = inputs.heartbeat.model_copy(update={"records": SMALL_RECORDS + 1})
    site.store.put_note(*HEARTBEAT, large.model_dump_json().encode())
    for given, asked in ((inputs, False), (old, True)):
        query, answer = given.others["deciding"]
        site.store.put_note(ANSWERS, query.key, encode({query.key: answer}))
        site.store.drop_note(REQUESTS, query.key)
        Monitor(site.store, site.config_sync).step()
        assert (query.key in site.store.note_keys(REQUESTS)) == asked


def test_a_filtered_guardrail_halts_with_nobody_looking(site):
    site.apply(config(metrics=METRICS, guardrails={"home_clicks": 0.05}), now_ms() - 60_000)
    site.start()
    home = {"properties": '{"surface":"home"}'}
    clicks = [f"{arm}-{n}" for arm, every in zip(ARMS, (2, 20), strict=True) for n in range(0, 400, every)]
    site.log([*searches(now_ms() - 50_000), *(("click", unit, now_ms() - 40_000, home) for unit in clicks)])
    halt = eventually(lambda: site.config_sync.refresh().phase("trial").halt)
    assert halt.author == "guardrail" and "home_clicks" in halt.reason


def test_grace_counts_after_the_end_and_puts_off_storing_the_results(site):
    refunds = {"refunds": {"sum": "refund", "grace": "30d"}, "prompt": {"sum": "refund"}}
    during_ms = site.ran(20, metrics=refunds)
    site.log([("refund", "control-0", during_ms + days * DAY_MS, {"value": 200.0}) for days in (0, 5, 19)])
    site.start()
    eventually(lambda: site.values("refunds") == (3, 0))
    assert site.values("prompt") == (1, 0)
    assert site.values("soon", metric="soon: {sum: refund, grace: 1w}") == (2, 0)
    assert any(note.startswith("refunds counts events until") for note in site.report()["notes"])
    assert not site.stored_files()
