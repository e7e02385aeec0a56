"""Exports count as reports do, and hold all that was acknowledged."""

import csv
import io
import random
import re
import socket
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.moments import Moments, sum_moments
from evenhand_service.history.export import Request
from evenhand_service.history.export_files import write_standard_output
from evenhand_service.history.summaries import summarize
from evenhand_service.offline.ope import evaluate_policies
from evenhand_service.runtime.clock import now_ms
from evenhand_service.tables.analyze import analyze
from tests.service.history.archives import archived, every_measure, exported
from tests.service.pipeline.rollup import world
from tests.service.tables.helpers import exposure, send, settled_report
from tests.support.evenhand import Consumer, Server, evenhand
from tests.support.oracle import Oracle
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
metrics: {revenue: {sum: purchase}}
layers: {ranking: {experiments: {tower: {traffic: 1, arms: [{name: old}, {name: new}]}}}}
"""


@pytest.mark.parametrize("seed", range(3))
def test_exports_equal_the_summaries_in_every_phase_and_view(tmp_path, engine, monkeypatch, seed):
    monkeypatch.setattr("evenhand_service.pipeline.archive.snapshot.SHARD_RECORDS", 300)
    records, version = world.records(random.Random(seed), 800, 40), world.versions()[-1]
    snapshot = archived(tmp_path, records)
    assert len(list(snapshot.shards(0, world.NOW_MS))) == 2
    oracle = Oracle(records, version.config.exclude_units)
    for phase in version.phases:
        spec = PhaseSpec.of(phase, version)
        summary = summarize(engine, snapshot, spec, every_measure(spec), world.NOW_MS, whole=True)
        for triggered in {False, bool(phase.definition.trigger)}:
            events, units = (
                exported(engine, snapshot, Request(shape, phase, triggered)) for shape in ("events", "units")
            )
            for name, arm in (summary.triggered if triggered else summary.exposed).arms.items():
                own = [row for row in units.to_pylist() if row["arm"] == name]
                assert (len(own), sum(row["mixed"] for row in own)) == (arm.units, arm.mixed_units)
                counts = Counter(row["type"] for row in events.to_pylist() if row["arm"] == name)
                assert counts == {kind: total.count for kind, total in arm.events.items()}
                for label, metric in version.metrics_of(phase).items():
                    if metric.key in arm.moments:
                        expected = arm.moments[metric.key]
                        found = Moments(sums_of(own, label))
                        assert found.cubes == pytest.approx(expected.cubes, abs=1e-6, rel=1e-14)
                        assert found.products[:3, :3] == pytest.approx(
                            expected.products[:3, :3], abs=1e-6, rel=1e-14
                        )
                        assert found.affected_units == expected.affected_units
        oracle.select(phase)
        for label in ("ctr", "revenue"):
            earlier = oracle.recent_sides(version.config.metrics[label])
            for row in units.to_pylist() if label in version.metrics_of(phase) else ():
                found = [value for name, value in row.items() if re.fullmatch(f"earlier_.*:{label}", name)]
                assert found == pytest.approx(earlier.get(row["unit"], [None] * 2)[: len(found)])


def sums_of(rows, name):
    top = "numerator" if f"numerator:{name}" in rows[0] else "metric"
    columns = [f"{top}:{name}", f"denominator:{name}"]
    closed = [row for row in rows if row[columns[0]] is not None]
    variables = [[row.get(c, c == columns[1]) or 0 for row in closed] for c in columns]
    nobody = np.zeros(len(closed), int)
    return sum_moments(nobody, 1, [*np.array(variables, float), 0, 0, 0], nobody > 0)[0]


def test_an_export_has_the_documented_columns_even_with_no_rows(tmp_path, engine):
    [phase] = [each for each in world.versions()[-1].phases if each.key == "brief:1"]
    snapshot, dimensions = archived(tmp_path, []), ["dimension:country", "dimension:app"]
    events = ["time", "type", "unit_type", "unit", "value", "id", "request", "item", "propensity", "arms"]
    choices = ["unit", "request", "item", "time", "propensity", *dimensions, "reward"]
    assert exported(engine, snapshot, Request()).column_names == [*events, *dimensions]
    assert exported(engine, snapshot, Request("events", phase)).column_names == ["arm", *events, *dimensions]
    assert exported(engine, snapshot, Request("choices")).column_names == choices
    units = exported(engine, snapshot, Request("units", phase)).column_names
    assert units[:6] == ["unit", "arm", "time", "mixed", *dimensions]
    ratio = [f"{when}{part}:ctr" for when in ("", "earlier_") for part in ("numerator", "denominator")]
    assert sorted(units[6:]) == sorted([*ratio, "metric:revenue", "earlier_metric:revenue"])


def traffic():
    rng, time, events = random.Random(0), now_ms() - 1000, []
    for unit in range(400):
        arm, appetite = ["old", "new"][unit % 2], rng.uniform(1, 50)
        events += [exposure(unit, "tower", arm, time=time, id="e", attributes={"country": "DE"})] * 2
        bought = {"type": "purchase", "unit": unit, "value": appetite + rng.random(), "id": "o"}
        events += [bought, bought, bought | {"value": appetite, "id": "before", "time": time - 10**7}]
    return events


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("export") / "data", partitions=2) as running:
        running.apply(CONFIG)
        yield running


def printed(*arguments):
    return list(csv.DictReader(io.StringIO(evenhand("export", *arguments).stdout)))


def test_an_export_made_at_once_gives_the_live_report_when_analysed(server, tmp_path):
    send(server, traffic())
    evenhand("export", "tower", "--units", "-o", path := tmp_path / "u.csv.gz", "--data-dir", server.data_dir)

    def settled():
        revenue = settled_report(server, "tower")["metrics"]["revenue"]
        return revenue["comparisons"].get("new", {}).get("cuped") and revenue["comparisons"]["new"]

    live = eventually(settled, timeout_s=60)
    options = {
        "metrics": ["metric:revenue"],
        "covariate": "earlier_metric:revenue",
        "by": "dimension:country",
    }
    report = analyze(path, arm="arm", control="old", **options)
    found = report.metrics["metric:revenue"].comparisons["new"]
    assert found.cuped.variance_removed > 0.9
    plain, live_plain = found.cuped.unadjusted, live["cuped"]["unadjusted"]
    assert (plain.difference, *plain.lift_interval) == pytest.approx(
        (live_plain["difference"], *live_plain["lift_interval"])
    )
    assert live["se"] <= found.se * 1.001
    assert report.breakdown.segments["DE"].units == {"old": 200, "new": 200}


def test_choices_are_joined_to_their_rewards_and_text_stays_text(server, tmp_path):
    def event(kind, item, **more):
        return {"type": kind, "units": {"user": "=1+1", "device": "d"}, "request": "r", "item": item, **more}

    events = [event("click", "a", id="c")] * 2 + [event("shown", "a", propensity=0.25)] * 2
    events += [event("shown", "'b", propensity=1), event("click", "c"), event("click", "'b", request="other")]
    send(server, [*events, event("shown", "old", propensity=0.5, time=now_ms() - 10**8)])
    rows = printed("--ope", "--since", "1h", "--data-dir", server.data_dir)
    found = sorted((row["unit"], row["item"], row["propensity"], row["reward"]) for row in rows)
    assert found == [("'=1+1", "''b", "1", "0"), ("'=1+1", "a", "0.25", "1")]
    with_target = pa.Table.from_pylist([row | {"target_propensity": 0.5} for row in rows])
    pq.write_table(with_target, path := tmp_path / "choices.parquet")
    assert evaluate_policies(path).estimates["ips"].value == pytest.approx(1 * 0.5 / 0.25 / 2)


@pytest.mark.parametrize("more", [{"propensity": 0}, {"propensity": 1.5}, {"propensity": 0.5, "item": None}])
def test_a_propensity_must_be_a_probability_of_an_item_in_a_request(server, more):
    event = {"type": "shown", "unit": "u", "request": "r", "item": "i"} | more
    reply = server.client.post(
        "/v1/events", json={"events": [{k: v for k, v in event.items() if v is not None}]}
    )
    assert (reply.status_code, "propensity" in reply.json()["errors"][0]["field"]) == (422, True)


def test_a_stopped_server_is_exported_whole_and_a_killed_one_is_reported_as_incomplete(tmp_path):
    with Server(tmp_path / "data", partitions=1) as stopped:
        stopped.apply(CONFIG)
        send(stopped, [{"type": "click", "unit": "u"}])
        settled_report(stopped, "tower")
        stopped.stop()
        assert len(printed("--data-dir", stopped.data_dir)) == 1
        stopped.start()
        send(stopped, [{"type": "click", "unit": "u"}])
    error = evenhand("export", "--data-dir", stopped.data_dir, "--wait", 0.5, status=1).stderr
    assert "have not read every acknowledged event" in error
    assert "may lack" in evenhand("export", "--data-dir", stopped.data_dir, "--wait", 0).stderr


def test_a_clusters_export_holds_what_was_just_acknowledged(tmp_path, cluster):
    settings = cluster | {"partitions": 2}
    with Server(tmp_path / "node", **settings) as node, Consumer(tmp_path / "consumer", **settings):
        node.apply(CONFIG)
        settled_report(node, "tower")
        send(node, traffic())
        options = [f"--{name}={value}" for name, value in cluster.items()]
        evenhand("export", "-o", tmp_path / "e.parquet", "--archive", tmp_path / "consumer/archive", *options)
    assert Counter(pq.read_table(tmp_path / "e.parquet")["type"].to_pylist()) == {
        "exposure": 400,
        "purchase": 800,
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("towel", 'Did you mean "tower"'),
        ("--units", "need an experiment"),
        ("--since yesterday", "Give a span"),
        ("-o x.xlsx", "ends in .parquet"),
        ("--namespace other", "no archive"),
    ],
)
def test_a_mistaken_export_says_what_to_do(server, arguments, cause):
    assert cause in evenhand("export", *arguments.split(), "--data-dir", server.data_dir, status=1).stderr


def test_a_spark_connect_server_that_is_down_is_named_and_its_token_is_not(server):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"sc://127.0.0.1:{unanswered.getsockname()[1]}/"
        options = "--engine", f"{url};token=hunter2", "--data-dir", server.data_dir
        error = evenhand("export", *options, status=1).stderr
    assert f"Spark did not start at {url}" in error
    assert "hunter2" not in error


@pytest.mark.parametrize("terminal", [True, False])
def test_control_characters_in_users_text_are_replaced_only_for_a_terminal(
    terminal, capsysbinary, monkeypatch
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    write_standard_output(iter([pa.table({"item": ["\x1b[2J\x9bé"]})]))
    shown = "\ufffd[2J\ufffdé" if terminal else "\x1b[2J\x9bé"
    assert capsysbinary.readouterr().out.decode() == f'"item"\n"{shown}"\n'
