"""The forms' conversions, refusals and samples, without a browser."""

import json
import shlex

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.config.loading import load_config, load_file
from evenhand.errors import InvalidConfig, InvalidInput
from evenhand.protocol.messages import ASSIGN_REQUEST, Arrival
from evenhand.versions import edits, lifecycle, ramp_and_ship
from evenhand.versions.apply_file import apply_file
from evenhand_service.dashboard.forms import experiment, metric, plan_wording, refusal_wording, sizing, values
from evenhand_service.dashboard.forms.fields import Fields
from evenhand_service.dashboard.sample_requests import sample_commands
from tests.support.programs import ROOT

WHO = {"author": "di", "now_ms": 1}
FILE = """
metrics:
  revenue: {sum: purchase}
layers:
  ranking:
    defaults: {model: old}
    experiments:
      tower:
        traffic: 0.27
        description: "  two\\nlines "
        tags: ["a, b", "2027"]
        arms: [{name: control}, {name: new, weight: 3, params: {model: "1.10", "a:b": [1, {c: null}]}}]
        targeting: {country: [DE], zip: {not_in: ["01067", "a,b", 5]}, build: {gt: 4, lte: 9.5}, beta: true}
        overrides: {"007": new}
        metrics: [revenue]
        conclusion: kept
        guardrails: {latency_p95: {margin: 0.07, halt_only: true}}
      other: {traffic: 0.3, arms: [{name: a}, {name: b}]}
"""
METRICS = [
    "{ratio: [click, exposure], where: {surface: search}, better: higher}",
    "{ratio: [{sum: dwell, where: {a: {gte: 2027-01-31}}}, [click, tap]], cap: 1500.5}",
    "{quantile: 0.999, of: latency, better: lower}",
    "{mean: purchase}",
    "{sum: [purchase, refund], grace: 30d}",
    "{count: like, window: {from: 7d, to: 2w}}",
    "{any: visit}",
    "{distinct: item, of: click}",
    "{funnel: [click, {count: cart, where: {v: {version_gte: '1.10'}}}, purchase], within: 1d}",
    "{rank: mrr, of: click}",
    "{rank: precision@5, of: click}",
    "{coverage: brand, of: click}",
]


def applied(text=FILE, current=None):
    return apply_file(current, load_file(text), lambda _: [], **WHO).version


def form_of(version, **typed):
    return experiment.to_fields(lifecycle.find(version, "tower")) | typed


@pytest.mark.parametrize(
    ("read", "typed", "value"),
    [
        *((values.read_number, each, 50_000) for each in ("50,000", "50 000", "50k", "5e4", "50_000")),
        *((values.read_percent, each, 0.005) for each in ("0.5", "0,5", ".5 %", "0,500")),
        (values.read_percent, "57", 0.57),
        *((values.read_duration, each, "7d") for each in ("7", "7d", "7 Days")),
        (
            values.read_params,
            'a: #fff\nb = "3"\nc: s3://x\nd: 3',
            {"a": "#fff", "b": "3", "c": "s3://x", "d": 3},
        ),
    ],
)
def test_values_are_read_as_people_type_them(read, typed, value):
    assert read(typed) == value


@pytest.mark.parametrize("typed", ["a", "a: [1", "a: 1\na: 2", "a: " + "[" * 30 + "]" * 30, "a: " + "9" * 30])
def test_params_that_no_file_could_hold_are_refused(typed):
    with pytest.raises(InvalidInput):
        values.read_params(typed)


@pytest.mark.parametrize(
    ("limit", "most", "words"),
    [
        ("yaml_reader.MAX_CONFIG_BYTES", 100, "the config is over"),
        ("yaml_reader.MAX_VALUES", 10, "passes 10 values"),
        ("loading.MAX_DEFINITIONS", 3, "the limit is 3"),
    ],
)
def test_a_config_that_no_file_could_hold_cannot_grow_but_can_shrink_and_stop(
    monkeypatch, limit, most, words
):
    version = applied(FILE.replace("null", "1").replace("9.5", "9").replace("[1, {c: 1}]", "1"))
    monkeypatch.setattr(f"evenhand.config.{limit}", most)
    for edit in (
        lambda: experiment.create(version, form_of(version, name="again"), **WHO),
        lambda: experiment.update(version, "tower", form_of(version, owner="di"), **WHO),
        lambda: metric.save(version, None, metric.BLANK | {"name": "m", "events": "a"}, **WHO),
    ):
        with pytest.raises(InvalidConfig, match=words):
            edit()
    assert lifecycle.update(version, "tower", {"conclusion": ""}, **WHO).version == 2
    assert lifecycle.stop(version, "tower", **WHO).version == 2


def test_an_edit_changes_only_the_field_that_was_typed_in():
    before = applied()
    assert experiment.update(before, "tower", form_of(before), **WHO) is before
    after = experiment.update(before, "tower", form_of(before, owner="Zoë"), **WHO)
    expected = lifecycle.find(before, "tower").definition.model_copy(update={"owner": "Zoë"})
    assert lifecycle.find(after, "tower").definition == expected


def test_what_the_form_shows_reads_back_as_the_same_experiment():
    before = applied()
    after = experiment.create(before, form_of(before, name="copy"), **WHO)
    was, now = (lifecycle.find(after, name).definition for name in ("tower", "copy"))
    for key in ("traffic", "tags", "arms", "overrides", "guardrails"):
        assert getattr(now, key) == getattr(was, key)
    assert now.targeting == was.targeting | {"country": "DE"}


@pytest.mark.parametrize("text", METRICS)
def test_every_kind_of_metric_can_be_defined_through_the_form(text):
    wanted = load_config(f"metrics: {{m: {text}}}").metrics["m"]
    version = metric.save(applied(), None, metric.to_fields(wanted) | {"name": "m"}, **WHO)
    assert version.config.metrics["m"] == wanted
    assert "None" not in metric.described(wanted) and wanted.events[0] in metric.described(wanted)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ({"traffic": "71"}, "Use at most 70%"),
        ({"traffic": "10"}, "tower has 27%, and cannot have less"),
        ({"traffic": "0.001"}, "from 0.01 to 100"),
        ({"mde": "3"}, "Smallest effect: this cannot change while tower runs"),
        ({"arms.1.name": "a b"}, "Arm 2, name"),
        ({"max_duration": "2 days"}, "shorter than the shortest run"),
        ({"guardrails.0.metric": "revenue"}, "whether higher or lower is better"),
        ({"guardrails.0.metric": "ctr", "guardrails.0.margin": "100"}, "Use less than 100"),
        ({"defaults": "model: other"}, "sets it is running: tower"),
        ({"kind": "interleaving"}, "Make the weights equal"),
        ({"layer": "+", "new_layer": "ranking"}, "Choose it from the list"),
        ({"description": "x" * 10_001}, "Description"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_uses_the_forms_words_and_units(typed, words):
    version = applied()
    with pytest.raises(InvalidConfig) as refused:
        experiment.update(version, "tower", form_of(version, **typed), **WHO)
    said = " ".join(each.message for each in refusal_wording.reword(refused.value, version))
    assert words in said and "`" not in said and "_duration" not in said


def test_a_rollback_of_a_ramp_says_first_that_it_halts():
    first = applied()
    ramped = ramp_and_ship.ramp(first, "tower", 0.5, **WHO)
    back = edits.rollback(ramped, first, **WHO)
    wording = worded(ramped, back)
    assert wording.steps[0].startswith("This halts tower") and not wording.warnings


def worded(before, after):
    return plan_wording.word(before, after, ramp_and_ship.plan_edit(before, after))


def test_a_ship_says_first_what_everyone_gets():
    before = applied()
    wording = worded(before, ramp_and_ship.ship(before, "tower", "new", **WHO))
    assert wording.steps[0].startswith("This gives all units of layer ranking what new got")
    assert [each.after for each in wording.sections[-1].differences] == ["Shipped"]


def test_stopping_a_halted_experiment_does_not_call_it_running():
    halted = edits.halt(applied(), "tower", reason="", **WHO)
    wording = worded(halted, lifecycle.stop(halted, "tower", **WHO))
    assert wording.steps[0].startswith("tower is halted already. It gives up its traffic")
    assert "Running" not in str(wording)


def test_a_draft_that_replaces_a_default_says_first_that_this_reaches_everyone():
    before = applied(FILE.replace("{model: old}", "{model: old, size: 1}"))
    fields = experiment.blank(before, "ranking") | {"name": "mine", "defaults": "size: 2"}
    assert worded(before, experiment.create(before, fields, **WHO)).steps == [
        "This changes size at once, for every unit of layer ranking that gets the defaults."
    ]


def test_an_edit_keeps_the_keys_that_were_set_in_a_file():
    planned = "goal: no_harm\n        ramp: {to: [0.4, 0.5], every: 90m}\n        conclusion:"
    before = applied(FILE.replace("conclusion:", planned).replace(", halt_only: true", ""))
    after = experiment.update(before, "tower", form_of(before, hypothesis="New"), **WHO)
    was, now = (lifecycle.find(each, "tower").definition.model_dump() for each in (before, after))
    assert now == was | {"hypothesis": "New"} and {"goal", "ramp", "metrics"} <= set(now)


def test_an_experiment_made_before_any_file_outlasts_the_first_file():
    fields = experiment.blank(lifecycle.BEFORE_ANY_FILE, "") | {"name": "mine", "new_layer": "ranking"}
    version = applied(current=experiment.create(lifecycle.BEFORE_ANY_FILE, fields | {"then": "start"}, **WHO))
    assert {phase.experiment for phase in version.running_phases} == {"mine", "tower", "other"}


def test_shipping_the_control_after_a_ship_restores_what_the_control_got():
    first = applied()
    shipped = ramp_and_ship.ship(first, "tower", "new", **WHO)
    assert set(shipped.config.layers["ranking"].defaults) == {"model", "a:b"}
    undone = ramp_and_ship.ship(shipped, "tower", "control", versions={1: first}.get, **WHO)
    assert undone.config.layers["ranking"].defaults == {"model": "old"}


@pytest.mark.parametrize(
    ("typed", "restated"),
    [
        ({"baseline": "5"}, "rate of 5% from one of 5.25%"),
        ({"baseline": "5%"}, "rate of 5% from one of 5.25%"),
        ({"baseline": "0.5"}, "for 50%, type 50%"),
        ({"baseline": "1,200", "sd": "300"}, "mean of 1,200 from one of 1,260"),
    ],
)
def test_sizing_restates_what_it_understood(typed, restated):
    assert restated in sizing.read(Fields(sizing.DEFAULTS | typed)).restated


def sampled(rule="1", traffic=0.0001):
    version = applied(f"""
exclude_units: [sample-1]
holdout: {{name: held, traffic: 0.5, unit_type: device}}
layers:
  l:
    unit_type: device
    experiments: {{e: {{traffic: {traffic}, arms: [{{name: a}}, {{name: b}}], targeting: {{x: {rule}}}}}}}
""")
    return version, sample_commands(version, version.phase("e"), "http://localhost", needs_key=False)


@pytest.mark.parametrize(
    "rule",
    [
        """["it's", b]""",
        "{not_in: [other-0, other-1]}",
        "{gt: 1, lt: 2, not_in: [1.5]}",
        "{lt: 0, not_in: [-1]}",
        "{gt: 2027-01-01, lt: 2027-01-03}",
        "{version_gte: '1.9', version_lt: '2', not_in: ['1.9']}",
        "{version_lt: '0.1'}",
    ],
)
def test_the_sample_passes_any_rule_and_avoids_the_holdout(rule):
    version, commands = sampled(rule)
    request = ASSIGN_REQUEST.parse(shlex.split(commands.split("\n")[0])[-1].encode(), Arrival(1, version))
    assert Snapshot(version).decide(request["units"], request["attributes"])[0].reason == "assigned"
    assert json.loads(shlex.split(commands)[-1])["events"][0]["units"] == request["units"]


def test_the_sample_enrols_a_unit_in_the_starter_config():
    version = applied((ROOT / "service/evenhand_service/cli/starter.yaml").read_text())
    (phase,) = version.running_phases
    first = sample_commands(version, phase, "http://localhost", needs_key=False).split("\n")[0]
    request = ASSIGN_REQUEST.parse(shlex.split(first)[-1].encode(), Arrival(1, version))
    assert Snapshot(version).decide(request["units"], {})[0].reason == "assigned"


@pytest.mark.parametrize(
    ("asked", "why"), [({"traffic": 0}, "no traffic"), ({"rule": "{gt: 2, lt: 1}"}, "rule")]
)
def test_there_is_no_sample_where_no_unit_can_join(asked, why):
    with pytest.raises(InvalidInput, match=why):
        sampled(**asked)


def test_a_ramp_reads_back_from_the_form_and_a_restart_begins_it_at_the_bottom():
    typed = {"ramp.to": "40, 60", "ramp.every": "12 hours"}
    version = experiment.update(before := applied(), "tower", form_of(before, **typed), **WHO)
    assert experiment.update(version, "tower", form_of(version), **WHO) is version
    version = ramp_and_ship.ramp(version, "tower", 0.4, **WHO)
    for more, share in (({}, 0.27), ({"traffic": "5"}, 0.05)):
        restarted = experiment.update(version, "tower", form_of(version, then="start", **more), **WHO)
        assert restarted.phase("tower", 2).share == share
    with pytest.raises(InvalidConfig) as refused:
        experiment.update(version, "tower", form_of(version, **{"ramp.to": "90"}), **WHO)
    (detail,) = refusal_wording.reword(refused.value, version)
    assert (detail.path, "Use at most 70%" in detail.message) == (("ramp.to",), True)
