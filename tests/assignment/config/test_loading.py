import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.config.fields import Model
from evenhand.config.loading import decode, load_config, with_lines
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits
from tests.assignment.configs import experiment, one_layer

ROOT = Path(__file__).parents[3]
BASE = """\
layers:
  ranking:
    experiments:
      e:
        traffic: 0.5
        arms: [{name: control}, {name: treatment}]
"""


def with_field(line):
    """BASE with this as line 7, in place of any field of the same name."""
    return BASE.replace(f" {line.partition(':')[0]}:", " #") + f"        {line}\n"


def errors_in(text):
    with pytest.raises(InvalidConfig) as refused:
        load_config(text)
    return refused.value.details


def loaded(line):
    return load_config(with_field(line)).layers["ranking"].experiments["e"]


def test_the_example_file_and_the_examples_in_the_docs_apply():
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.DOTALL)
    assert examples
    for text in [(ROOT / "config/experiments.yaml").read_text(), *examples]:
        assert edits.apply(None, load_config(text), author="", now_ms=0).phases


@pytest.mark.parametrize(
    ("line", "field", "words"),
    [
        ("trafic: 0.5", "trafic", 'Did you mean "traffic"?'),
        ("traffic: 50", "traffic", "50 is not a share"),
        ("traffic: 50%", "traffic", '"50%" is not a number'),
        ("traffic: 0,5", "traffic", '"0,5" is not a number'),
        ("traffic: true", "traffic", "true is not a number"),
        ("traffic: .nan", "traffic", '".nan" is not a finite'),
        ("traffic: 1e999", "traffic", '"1e999" is not a finite'),
        ("traffic: 0.00001", "traffic", "Use at least 0.0001"),
        ("arms: [{name: a}]", "arms", "List at least 2"),
        ("arms: [{name: a}, b]", "arms[1]", '"b" is not a map'),
        ("arms: [{name: a}, {weight: 1}]", "arms[1].name", "required"),
        ("arms: [{name: a}, {name: a}]", "arms[1]", '"a" is listed twice'),
        ("arms: [{name: a}, {name: 'b:c'}]", "arms[1].name", '"b:c" is not a name'),
        ('arms: [{name: a}, {name: "b\\n"}]', "arms[1].name", "is not a name"),
        ("arms: [{name: a}, {name: b, weight: 0.5}]", "arms[1].weight", "0.5 is not a whole number"),
        ("arms: [{name: a}, {name: b, weight: 0}]", "arms[1].weight", "at least 1"),
        ("arms: [{name: a}, {name: b, weight: 20000}]", "arms[0].weight", "would get no units"),
        ("arms: [{name: a}, {name: b, param: {}}]", "arms[1].param", 'Did you mean "params"?'),
        ("overrides: {qa: treatmnt}", "overrides.qa", 'Did you mean "treatment"?'),
        ("overrides: {'': control}", "overrides.", "is not a unit"),
        ("primary: CTR", "primary", 'Did you mean "ctr"?'),
        ("metrics: [zzz]", "metrics[0]", "Choose from: ctr, latency_p95."),
        ("guardrails: {latency_p59: 0.1}", "guardrails.latency_p59", 'Did you mean "latency_p95"?'),
        ("guardrails: {ctr: 5}", "guardrails.ctr", "below 1"),
        ("guardrails: {ctr: 5%}", "guardrails.ctr.margin", '"5%" is not a number'),
        ("guardrails: {ctr: {margin: 0.1, halt_only: yes}}", "guardrails.ctr.halt_only", "true or false"),
        ("min_duration: 7", "min_duration", "as in 7d"),
        ("max_duration: 3d", "max_duration", "shorter than min_duration, 7d"),
        ("status: paused", "status", "'draft', 'running' or 'stopped'"),
        ("phase: 0", "phase", "at least 1"),
        ("targeting:", "targeting", "{} for none"),
        ("targeting: {a: null}", "targeting.a", "null cannot be matched"),
        ("targeting: {a: []}", "targeting.a", "List at least 1"),
        ("targeting: {a: [b, [c]]}", "targeting.a[1]", "cannot be matched"),
        ("targeting: {a: {}}", "targeting.a", "the rule is empty"),
        ("targeting: {a: {notin: [b]}}", "targeting.a.notin", 'Did you mean "not_in"?'),
        ("targeting: {a: {gte: 1.2.3}}", "targeting.a.gte", "use version_gte"),
        ("targeting: {a: {version_lt: new}}", "targeting.a.version_lt", '"new" is not a version'),
    ],
)
def test_a_bad_field_gets_one_error_with_its_path_line_value_and_remedy(line, field, words):
    (error,) = errors_in(with_field(line))
    assert (error.field, error.line) == (f"layers.ranking.experiments.e.{field}", 7)
    assert words in error.message


@pytest.mark.parametrize(
    ("file", "field", "words"),
    [
        ({"layer": {}}, "layer", 'Did you mean "layers"?'),
        ({"layers": {"a b": {}}}, "layers.a b", "is not a name"),
        ({"dimensions": ["a", "a"]}, "dimensions[1]", "listed twice"),
        ({"metrics": {"m": {"sum": "a", "count": "a"}}}, "metrics.m", "sum and count"),
        ({"metrics": {"m": {"quantile": 0.5}}}, "metrics.m", "go together"),
        ({"metrics": {"m": {"quantile": 95, "of": "a"}}}, "metrics.m.quantile", "less than 1"),
        ({"metrics": {"m": {"ratio": ["a", {"count": "a"}]}}}, "metrics.m.ratio", "write {mean: a}"),
        ({"metrics": {"m": {"ratio": ["a", {"summ": "b"}]}}}, "metrics.m.ratio[1].summ", "Did you mean"),
        ({"metrics": {"m": {"ratio": ["a", {}]}}}, "metrics.m.ratio[1]", "either `sum` or `count`"),
        ({"metrics": {"m": {"sum": []}}}, "metrics.m.sum", "at least 1"),
        ({"metrics": {"m": {"sum": "a", "where": {"p": {"gtt": 1}}}}}, "metrics.m.where.p.gtt", "known key"),
        ({"metrics": {"m": {"sum": "a", "where": {"p": ["x" * 5000]}}}}, "metrics.m.where", "limit is 4,096"),
        ({"metrics": {"m": {"sum": "a", "grace": "53w"}}}, "metrics.m.grace", "at most 365d"),
        ({"metrics": {"m": {"sum": "a", "within": "1d"}}}, "metrics.m", "time allowed for a funnel"),
        ({"metrics": {"m": {"rank": "precision", "of": "a"}}}, "metrics.m.rank", "precision@K"),
        ({"metrics": {"m": {"rank": "mrr"}}}, "metrics.m", "{rank: mrr, of: click}"),
        ({"metrics": {"m": {"funnel": ["a", {"sum": "b"}]}}}, "metrics.m", "in place of `sum`"),
        ({"metrics": {"m": {"coverage": "item", "of": "a", "cap": 1}}}, "metrics.m", "whole arm"),
        ({"metrics": {"m": {"ratio": ["a"]}}}, "metrics.m.ratio", "at least 2"),
        ({"metrics": {"m": {"any": "a", "window": {"from": "2d", "to": "1d"}}}}, "metrics.m.window", "empty"),
        ({"metrics": {"m": {"any": "a", "window": {"form": "0s", "to": "1d"}}}}, "window.form", '"from"?'),
        ({"metrics": {f"m{n}": {"any": "a"} for n in range(199)}}, "metrics", "at most 200"),
        (
            {"metrics": {"m": {"any": "a"}}} | one_layer(e=experiment(guardrails={"m": 0.1})),
            "guardrails.m",
            "`better",
        ),
        ({"layers": {name: {"defaults": {"p": 1}} for name in "ab"}}, "b.defaults.p", "belongs to layer a"),
        (
            {"layers": {name: {"experiments": {"e": experiment()}} for name in "ab"}},
            "b.experiments.e",
            "layer a",
        ),
        (one_layer(**dict.fromkeys("ab", experiment(overrides={"q": "control"}))), "b.overrides.q", "also"),
        (
            one_layer(h=experiment()) | {"holdout": {"name": "h", "traffic": 0.1}},
            "experiments.h",
            "the holdout",
        ),
        ({"holdout": {"name": "h", "traffic": 1}}, "holdout.traffic", "at most 0.9999"),
        ({"holdout": {"name": "h", "traffic": 0.1, "params": {"p": 1}}}, "holdout.params.p", "any layer"),
        (one_layer({"p": "x" * 2**20}, **{f"e{n}": experiment(0) for n in range(20)}), "defaults", "32 MiB"),
    ],
)
def test_a_bad_json_config_is_refused_as_clearly(file, field, words):
    (error,) = errors_in(json.dumps(file))
    assert error.field.endswith(field)
    assert words in error.message


def test_errors_of_every_kind_come_at_once_in_file_order():
    other = "      f:\n        traffic: 2\n        traffic: 3\n        arms: 4\n"
    assert [each.line for each in errors_in(with_field("primary: nope") + other)] == [7, 9, 10, 11]


def test_an_unsafe_edit_is_given_its_line():
    first = edits.apply(None, load_config(BASE), author="", now_ms=0)
    text = with_field("traffic: 0.1")
    with pytest.raises(UnsafeEdit, match=r"^line 7: .*traffic: going from 0.5 to 0.1"), with_lines(text):
        edits.apply(first, load_config(text), author="", now_ms=0)


@pytest.mark.parametrize("text", ["layers: {}\n\nlayers: {}", '{"layers": {},\n\n\t"l\\u0061yers": {}}'])
def test_a_duplicate_key_names_both_lines(text):
    assert list(map(str, errors_in(text))) == [
        'line 3: layers: "layers" was already given on line 1. Keep one of them.'
    ]


def test_keys_and_text_are_taken_as_written():
    assert list(
        loaded("overrides: {123: control, 007: control, 1.10: control, true: control}").overrides
    ) == [
        "123",
        "007",
        "1.10",
        "true",
    ]
    assert loaded("targeting: {app: {version_gte: 1.10}}").targeting["app"].version_gte == "1.10"
    assert [arm.name for arm in loaded("arms: [{name: 01}, {name: false}]").arms] == ["01", "false"]


@pytest.mark.parametrize("key", ["description", "hypothesis", "conclusion"])
def test_free_text_may_be_left_empty(key):
    assert load_config(with_field(f"{key}:")) == load_config(BASE)


def test_scalars_follow_yaml_1_2():
    scalars = "[NO, on, 2027-01-02, 12:30, s3://a, 010, 0x10, 1e3, 1_000, ~, True, '1']"
    text = "layers: {a: {defaults: {p: " + scalars + "}}}"
    assert json.dumps(load_config(text).layers["a"].defaults["p"]) == (
        '["NO", "on", "2027-01-02", "12:30", "s3://a", 10, 16, 1000.0, "1_000", null, true, "1"]'
    )


def test_anchors_and_merges_share_settings():
    config = load_config(BASE.replace(" e:", " e: &shared") + "      f: {<<: *shared, traffic: 0.1}\n")
    first, second = config.layers["ranking"].experiments.values()
    assert (second.arms, second.traffic) == (first.arms, 0.1)


def test_a_file_saved_on_windows_means_the_same():
    for text in (BASE, json.dumps(one_layer(e=experiment(description="😀")), indent="\t")):
        assert load_config(decode(text.replace("\n", "\r\n").encode("utf-8-sig"))) == load_config(text)
    with pytest.raises(InvalidConfig, match="line 2: this is not UTF-8"):
        decode("layers: {}\n# café".encode("cp1252"))


def bomb(leaf, levels):
    rows = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels))
    return "\n".join([f"a0: &a0 {leaf}", *rows])


REFUSED_WHOLE = {
    "empty": ("# nothing\n", "is empty"),
    "list": ("- a", "is not a map"),
    "tab": ("layers:\n\ta: {}", "line 2: this is not YAML"),
    "truncated": ('{"layers": {', "this is not YAML or JSON"),
    "control character": ("\n\nlayers: \0", "line 3: control characters"),
    "lone surrogate": ('{"layers": {"\\ud800": {}}}', "escape"),
    "two documents": ("layers: {}\n---\nlayers: {}", "line 3: a second document"),
    "tag": ("layers: !!python/object:dict {}", "the tag"),
    "complex key": ("[a]: b", "a key must be text"),
    "cycle": ("layers: &a [*a]", "no complete anchor"),
    "bad merge": ("<<: [1]", "cannot merge 1"),
    "huge integer": ("layers: {a: {defaults: {p: %s}}}" % ("9" * 5000), "64-bit"),
    "alias bomb": (bomb("x", 30), "line 7: with its aliases expanded"),
    "bomb of text": (bomb("x" * 100_000, 3), "line 3: with its aliases expanded"),
    "deep": ("[" * 1_000_000, "nest"),
    "deep json": ("[" * 500 + "]" * 500, "more than 32 deep"),
    "deep by aliases": (
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
        "32 deep",
    ),
    "long parent key": (json.dumps({"layers": {"x" * 257: {}}}), "may have 256 characters"),
    "many rules": (json.dumps(one_layer(e={"targeting": dict.fromkeys(range(25_000), 1)})), "come to 25,002"),
    "oversize": ("#" * (4 * 2**20 + 1), "over 4 MiB"),
}


@pytest.mark.parametrize("name", REFUSED_WHOLE)
def test_text_that_is_no_config_is_refused_with_the_cause(name):
    text, words = REFUSED_WHOLE[name]
    (error,) = errors_in(text)
    assert words in str(error)


def test_messages_are_few_short_and_free_of_escapes():
    found = errors_in(json.dumps({f"\x1b[2J\x9b{n}{'x' * 1000}": 1 for n in range(500)}))
    assert len(found) == 100
    assert all(str(each).isprintable() and len(str(each)) < 300 for each in found)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON_VALUES, st.booleans())
def test_any_json_value_is_read_as_the_standard_library_reads_it(value, escaped):
    text = json.dumps(one_layer({"p": value}), ensure_ascii=escaped)
    assert json.dumps(load_config(text).layers["ranking"].defaults["p"]) == json.dumps(value)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(JSON_VALUES)
def test_any_value_in_any_place_loads_or_is_refused_with_a_line(value):
    rich = experiment(
        targeting={"a": {"gt": 1}}, guardrails={"ctr": {"margin": 0.1}}, overrides={"q": "control"}
    )
    metrics = {"m": {"ratio": ["a", "b"], "window": {"to": "1d"}}}
    file = one_layer(e=rich) | {"metrics": metrics, "holdout": {"name": "h", "traffic": 0.1}}
    for container, key in list(places(file)):
        kept, container[key] = container[key], value
        try:
            load_config(json.dumps(file))
        except InvalidConfig as error:
            assert {each.line for each in error.details} == {1}
        container[key] = kept


def test_an_unknown_key_that_looks_like_pydantics_marker_is_refused():
    with pytest.raises(InvalidConfig, match="is not a known key"):
        load_config('layers: {ranking: {"[key]": null}}')


def test_a_misspelt_key_is_corrected_in_every_kind_of_map():
    rules = {"age": {"gt": 1}}
    sides = [{"count": "a", "where": rules}, {"count": "b"}]
    metrics = {
        "m": {"ratio": sides, "window": {"to": "1d"}},
        "f": {"funnel": sides, "where": rules},
    }
    ramp, guardrails = {"to": [1], "every": "1d"}, {"ctr": {"margin": 0.1}}
    file = one_layer(e=experiment(traffic=0.1, targeting=rules, guardrails=guardrails, ramp=ramp))
    config = load_config(json.dumps(file | {"metrics": metrics, "holdout": {"name": "h", "traffic": 0.1}}))
    tree, seen = config.model_dump(mode="json", by_alias=True, exclude_none=True), set()

    def visit(value, written):
        if isinstance(value, Model):
            seen.add(type(value))
            key = max(written, key=len)
            written[f"{key}s"] = 1
            with pytest.raises(InvalidConfig, match=f"{key}s. is not a known key.*{key}"):
                load_config(json.dumps(tree))
            del written[f"{key}s"]
        if isinstance(value, Model | dict | tuple):
            for key, each in enumerate(value) if isinstance(value, tuple) else dict(value).items():
                if isinstance(value, tuple) or key in written:
                    visit(each, written[key])

    visit(config, tree)
    assert seen == {each for each in Model.__subclasses__() if each.__module__.startswith("evenhand.config")}


def test_a_no_break_space_that_breaks_the_file_is_pointed_out():
    with pytest.raises(InvalidConfig, match="Line 2 has a no-break space"):
        load_config("layers:\n  a:\N{NO-BREAK SPACE}{}\n  b: {}\n")
