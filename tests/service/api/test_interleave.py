import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.errors import InvalidMessage
from evenhand.interleaving import coin
from evenhand.protocol.interleave_request import INTERLEAVE_REQUEST
from evenhand.protocol.parsing import Parser
from tests.service.api.harness import problem, raw_request, read_reply, running_worker, scrape

CONFIG = """
layers:
  ranking:
    experiments:
      merged:
        kind: interleaving
        traffic: 1
        arms: [{name: old}, {name: new}]
        targeting: {country: DE}
        overrides: {qa: new}
      planned: {kind: interleaving, traffic: 1, arms: [{name: old}, {name: new}], status: draft}
  feed:
    unit_type: device
    experiments:
      split: {traffic: 0.5, arms: [{name: old}, {name: new}]}
      by-device: {kind: interleaving, traffic: 0.5, arms: [{name: old}, {name: new}]}
"""
REQUEST = {
    "unit": "u1",
    "attributes": {"country": "DE"},
    "experiment": "merged",
    "request": "r1",
    "rankings": {"old": [*"sabbc"], "new": [*"sxyz"]},
    "k": 4,
}
FIRST = ("old", "new")[coin("merged", 1, "u1", "r1")]
EXPOSURE = {"type": "exposure", "unit": "u1", "experiment": "merged", "phase": 1, "arm": "old"}


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


@pytest.fixture
def worker(_shared):
    _shared.new_records()
    return _shared


def post(worker, **fields):
    body = {name: value for name, value in (REQUEST | fields).items() if value is not None}
    return worker.client.post("/v1/interleave", json=body)


def served(worker, **fields):
    reply = post(worker, **fields).raise_for_status().json()
    return reply["reason"], [(each["item"], each["arm"]) for each in reply["items"]]


def test_a_page_is_merged_and_logged_with_who_gave_what(worker):
    pair = [("a", "old"), ("x", "new")][:: 1 if FIRST == "old" else -1]
    cut = {"old": "b", "new": "y"}[FIRST]
    assert served(worker) == ("interleave", [("s", None), *pair, (cut, None)])
    (record,) = worker.new_records()
    assert (record["type"], record["unit"], record["request"]) == ("exposure", "u1", "r1")
    assert (record["arms"], record["pairs"]) == ([f"merged:1:{FIRST}"], [item for item, _ in pair])
    assert scrape(worker.admin)["evenhand_http_requests_total", "interleave", "2xx"] >= 1


def test_a_retry_has_the_same_list_and_id_and_the_next_page_has_the_rest(worker):
    (_, page), (_, again), (_, rest) = served(worker), served(worker), served(worker, offset=4)
    assert page == again
    assert sorted(item for item, _ in page + rest) == sorted("sabcxyz")
    one, retry, later = worker.new_records()
    assert one["id"] == retry["id"] != later["id"]
    assert one["arms"] == later["arms"]


def test_the_fast_path_and_the_app_give_the_same_bytes(worker):
    body = json.dumps(REQUEST).encode()
    with worker.connect() as (sock, stream):
        sock.sendall(
            raw_request("/v1/interleave", body) + raw_request("/v1/interleave", body, "Connection: close")
        )
        fast, app = read_reply(stream), read_reply(stream)
    assert (fast.status, fast.body) == (app.status, app.body) == (200, post(worker).content)


@pytest.mark.parametrize(
    ("fields", "reason", "items"),
    [
        ({"attributes": None}, "not_targeted", "sabc"),
        ({"attributes": None, "offset": 2}, "not_targeted", "bc"),
        ({"experiment": "planned"}, "no_experiment", "sabc"),
        ({"experiment": "by-device"}, "missing_unit", "sabc"),
        ({"unit": "qa"}, "override", "sxyz"),
    ],
)
def test_a_unit_outside_gets_one_rankers_list_and_is_not_logged(worker, fields, reason, items):
    assert served(worker, **fields) == (reason, [(item, None) for item in items])
    assert worker.new_records() == []


def test_only_the_units_that_assign_tells_to_interleave_are_merged(worker):
    found = set()
    for device in map(str, range(12)):
        units = {"device": device}
        assigned = worker.client.post("/v1/assign", json={"units": units}).json()["layers"]["feed"]
        found.add((assigned["experiment"], served(worker, experiment="by-device", units=units)[0]))
    assert found == {("by-device", "interleave"), ("split", "no_experiment")}
    labelled = [each for each in worker.new_records() if "by-device" in str(each.get("arms"))]
    assert labelled and all("pairs" in each and each["unit_type"] == "device" for each in labelled)


def test_callers_get_the_control_once_it_is_halted_turned_into_an_ab_test_or_deleted(tmp_path):
    control = [(item, None) for item in "sabc"]
    with running_worker(tmp_path, config=CONFIG) as worker:
        worker.admin.post("/v1/experiments/merged/halt").raise_for_status()
        assert served(worker) == ("halted", control)
        for config in (CONFIG.replace("kind: interleaving\n", "phase: 2\n"), "layers: {}"):
            worker.admin.put("/v1/config", content=config).raise_for_status()
            assert served(worker) == ("no_experiment", control)


def test_integers_come_back_as_sent_and_are_logged_as_text(worker):
    assert {item for item, _ in served(worker, rankings={"old": [1], "new": [2]}, k=2)[1]} == {1, 2}
    assert sorted(worker.new_records()[0]["pairs"]) == ["1", "2"]
    assert served(worker, rankings={"old": [7], "new": ["7"]})[1] == [("7", None)]


@pytest.mark.parametrize("item", ['say "hi"', "a\\b", "line\nbreak", "é漢😀", "%s{}", ",{item:"])
def test_items_come_back_whatever_they_hold(worker, item):
    assert served(worker, rankings={"old": ["s", item], "new": ["s", item]})[1] == [("s", None), (item, None)]


def test_empty_lists_give_an_empty_page(worker):
    assert served(worker, rankings={"old": [], "new": []}, k=None) == ("interleave", [])


@pytest.mark.parametrize(
    ("old", "new", "page", "lengths"),
    [
        ("abcde", "vwxyzq", {"k": 4}, None),
        ("ab", "xy", {"k": 4}, None),
        ("aaaabcde", "wxyz", {"k": 4}, None),
        ("abcde", "", {"k": 4}, {"old": 4, "new": 0}),
        ("aabba", "vwxyz", {"k": 4}, {"old": 2, "new": 4}),
        ("abcde", "tuvwxyz", {"k": 4, "offset": 2}, {"old": 5, "new": 6}),
        ("", "", {"k": None}, {"old": 0, "new": 0}),
    ],
)
def test_lists_that_are_empty_or_unequally_short_are_logged(worker, old, new, page, lengths):
    for request in "abcdef":
        fields = page | {"rankings": {"old": [*old], "new": [*new]}, "request": request}
        post(worker, **fields)
        worker.post_events(post(worker, **fields, expose=False).json()["exposure"])
        order = ("new", "old") if coin("merged", 1, "u1", request) else ("old", "new")
        expected = lengths and [lengths[arm] for arm in order]
        assert [record.get("lengths") for record in worker.new_records()] == [expected] * 2


def test_an_exposure_sent_later_makes_the_same_record(worker):
    post(worker).raise_for_status()
    (direct,) = worker.new_records()
    exposure = post(worker, expose=False, time=direct["time"]).json()["exposure"]
    assert worker.new_records() == []
    worker.post_events(exposure).raise_for_status()
    assert worker.new_records() == [direct]


def test_an_exposure_copied_from_assign_enrols_nobody(worker):
    worker.post_events(EXPOSURE).raise_for_status()
    assert "arms" not in worker.new_records()[0]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"experiment": "split"}, "experiment"),
        ({"experiment": "absent"}, "experiment"),
        ({"request": None}, "request"),
        ({"unit": None}, "unit"),
        ({"k": 0}, "k"),
        ({"offset": -1}, "offset"),
        ({"rankings": {"old": []}}, "rankings"),
        ({"rankings": {"old": [], "nwe": []}}, "rankings"),
        ({"rankings": {"old": ["a", None], "new": []}}, "rankings.old[1]"),
        ({"rankings": {"old": [True], "new": []}}, "rankings.old[0]"),
        ({"rankings": {"old": ["é" * 129], "new": []}}, "rankings.old[0]"),
        ({"rankings": {"old": [1] * 10_001, "new": []}}, "rankings.old"),
        (
            {"rankings": {arm: [f"{arm}{n:250}" for n in range(600)] for arm in ("old", "new")}, "k": 1200},
            "k",
        ),
    ],
)
def test_a_bad_request_names_its_field_and_logs_nothing(worker, fields, field):
    assert problem(post(worker, **fields), 422)["errors"][0]["field"] == field
    assert worker.new_records() == []


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"pairs": ["a", "b"]}, "request"),
        ({"pairs": [], "request": "r", "lengths": [1]}, "lengths"),
        ({"pairs": [], "request": "r", "lengths": [1, 2**31]}, "lengths[1]"),
        ({"pairs": ["a"], "request": "r"}, "pairs"),
        ({"pairs": [], "request": "r", "experiment": "split"}, "pairs"),
        ({"pairs": [], "request": "r", "type": "click"}, "type"),
        ({"pairs": [], "request": "r", "phase": 2}, "phase"),
    ],
)
def test_a_bad_client_made_exposure_names_its_field(worker, fields, field):
    assert problem(worker.post_events(EXPOSURE | fields), 422)["errors"][0]["field"] == f"events[0].{field}"


items = st.sampled_from(
    ["a", "7", "", 'q"', "é", "x" * 256, "x" * 257, 7, 0, 2**63, 2**70, 1.0, True, None, []]
)


@given(st.lists(items, max_size=2), st.lists(items, max_size=2), st.sampled_from([3, 3.0, 2**70, "3"]))
def test_the_quick_parser_agrees_with_the_general_one(old, new, k):
    body = json.dumps(REQUEST | {"rankings": {"old": old, "new": new}, "k": k}, ensure_ascii=False).encode()
    outcomes = []
    for parser in (INTERLEAVE_REQUEST, Parser(INTERLEAVE_REQUEST.adapter)):
        try:
            outcomes.append(json.dumps(parser.parse(body), sort_keys=True))
        except InvalidMessage as invalid:
            outcomes.append(invalid.details)
    assert outcomes[0] == outcomes[1]
