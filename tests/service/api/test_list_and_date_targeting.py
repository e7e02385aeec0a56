import pytest

from evenhand import Client
from evenhand.config.loading import load_config
from evenhand.errors import InvalidInput
from tests.service.api.harness import KEY, running_worker

RULES = {
    "listed": "[beta, 7]",
    "unlisted": "{not_in: [staff]}",
    "range": "{gte: 2, lt: 4}",
    "january": "{gte: 2027-01-01, lte: 2027-01-31}",
    "after": '{gt: "2027-01-02T10:00:00+01:00"}',
}
CASES = {
    "listed": ([["a", "beta"], ["7"], "beta"], [[], ["a"], [True], "a"]),
    "unlisted": ([[], ["a"], "a"], [["a", "staff"], "staff", None]),
    "range": ([[9, 3], 2], [[1, 5], [], ["x"]]),
    "january": (
        ["2027-01-01", "2027-01-31T23:59:59.999Z", "2027-02-01T00:30:00+01:00", ["1999-01-01", "2027-01-09"]],
        ["2026-12-31", "2027-02-01", "2027-01-01T00:30:00+01:00", "2027-01-32", 1799000000000, "soon"],
    ),
    "after": (["2027-01-02T09:00:00.001", "2027-01-03"], ["2027-01-02T09:00:00Z", "2027-01-02"]),
}


def config(rules):
    return "layers:\n" + "".join(
        f"  {name}:\n    defaults: {{{name}: false}}\n    experiments:\n      {name}:\n        traffic: 1\n"
        f"        targeting: {{x: {rule}}}\n"
        f"        arms: [{{name: a}}, {{name: b, params: {{{name}: true}}}}]\n"
        for name, rule in rules.items()
    )


def test_lists_and_dates_are_targeted_alike_by_every_way_in(tmp_path):
    with (
        running_worker(tmp_path, config=config(RULES)) as worker,
        Client(f"http://127.0.0.1:{worker.port}", KEY, local=True) as client,
    ):
        assert client.wait_until_ready(30)

        def reasons(layer, value):
            request = {"unit": "u", "attributes": {"x": value}}
            context = {"context": {"targetingKey": "u", "x": value}}
            flag = worker.client.post(f"/ofrep/v1/evaluate/flags/{layer}", json=context).json()
            explained = worker.admin.post("/v1/explain", json=request).json()["layers"][layer]
            assert any("passes the rule" in step for step in explained["steps"]) == bool(explained["arm"])
            return {
                worker.client.post("/v1/assign", json=request).json()["layers"][layer]["reason"],
                flag["metadata"]["reason"],
                explained["reason"],
                client.assign(**request).layers[layer].reason,
            }

        for layer, groups in CASES.items():
            for values, reason in zip(groups, ("assigned", "not_targeted"), strict=True):
                for value in values:
                    assert reasons(layer, value) == {reason}, (layer, value)


@pytest.mark.parametrize(
    ("rule", "words"), [("{gte: 2027-02-30}", "or a date"), ("{gte: 2027-01-01, lt: 5}", "mix a number")]
)
def test_a_bound_that_nothing_could_pass_is_refused(rule, words):
    with pytest.raises(InvalidInput, match=words):
        load_config(config({"a": rule}))
