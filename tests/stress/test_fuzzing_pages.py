"""Fuzzing of the dashboard's forms and searches, through a real worker."""

import json
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.config.fields import canonical
from evenhand.config.loading import load_config
from evenhand.config.yaml_writer import to_yaml
from evenhand.errors import InvalidConfig
from evenhand.versions import lifecycle
from evenhand_service.dashboard.forms import experiment, metric, rules, sizing
from evenhand_service.results.search import Filters
from tests.service.api.harness import running_worker
from tests.service.dashboard import site
from tests.service.dashboard.test_forms import METRICS, WHO, applied
from tests.stress.mutation import TEXTS

CONFIG = site.config(
    targeting={"country": ["DE"], "build": {"gt": 4}},
    guardrails={"latency_p95": 0.1},
    overrides={"qa": "control"},
) | {
    "metrics": {
        f"m{n}": load_config(f"metrics: {{m: {each}}}").metrics["m"].model_dump()
        for n, each in enumerate(METRICS)
    }
}
VERSION = applied(json.dumps(CONFIG))
WORDS = [
    *("0", "-0", "1", "0.001", "0.01", "99.99", "100", "100%", "1e15", "1e-99", "999999w", "0.000001ms"),
    *("0s", "1,,2", "+", "a:1", "a:[", '"a":{}', "true", "2027-01-31", "ctr", "m8", "m11", "exposure"),
    *(*experiment.KINDS, *sizing.GOALS, *rules.TESTS, "no_harm", "ship", "halt", "start"),
    *(*metric.KINDS, "", "", "9" * 30, "x" * 300, "ranking", "unused", "tower", "treatment", site.MARKUP),
    *("arms", "arms.0", "funnel", "funnel.0.where", "guardrails", "targeting"),
]
TYPED = st.sampled_from(WORDS) | TEXTS


def sent(fields, groups):
    return {name: text for group in groups for name, text in fields.group(group).items()}


def edited(form, *more):
    changes = st.dictionaries(st.sampled_from(sorted({*form, *more})), TYPED, min_size=1, max_size=3)
    return changes.map(lambda typed: form | typed)


def experiment_forms(name):
    form = sent(experiment.to_fields(lifecycle.find(VERSION, name)), experiment.GROUPS)
    form |= {"name": "fresh", "then": "save", "baseline": "10%", "daily": "1000", "mde": "5", "opened": "1"}
    return edited(form, *experiment.LABELS, "ramp.to", "ramp.every", "sd", "add", "remove")


def metric_forms(name):
    form = sent(metric.to_fields(VERSION.config.metrics[name]), metric.GROUPS) | {
        "name": "fresh",
        "opened": "1",
    }
    return edited(form, *metric.LABELS, "window.to", "where.0.attribute", "where.0.values", "add", "remove")


EXPERIMENTS = st.sampled_from(["tower", "drafted", "merged", "rolling", "picks"])
METRIC_NAMES = st.sampled_from(sorted(CONFIG["metrics"]))
VERBS = st.sampled_from(["start", "ramp", "pause", "resume", "halt", "stop", "restart", "ship", "delete"])
ACTIONS = edited({"opened": "1"}, "arm", "reason", "traffic", "phase", "conclusion", "version")
FORMS = st.one_of(
    EXPERIMENTS.flatmap(
        lambda name: st.tuples(st.sampled_from(["/new", f"/experiments/{name}/edit"]), experiment_forms(name))
    ),
    METRIC_NAMES.flatmap(
        lambda name: st.tuples(
            st.sampled_from(["/config/new-metric", f"/config/metrics/{name}"]), metric_forms(name)
        )
    ),
    st.tuples(st.builds("/experiments/{}/{}".format, EXPERIMENTS, VERBS | st.just("conclude")), ACTIONS),
)
QUERIES = st.one_of(
    st.tuples(st.just("/experiments"), edited({}, *Filters.model_fields, "page")),
    st.tuples(st.just("/size"), edited(sizing.DEFAULTS, *sizing.FIELDS)),
    st.tuples(st.just("/units"), edited({"unit.user": "u1"}, "attributes", "unit.device")),
    st.tuples(st.just("/audit"), edited({}, "topic", "before")),
    st.tuples(st.just("/config/new-metric"), edited({}, "tried", "name")),
    st.tuples(EXPERIMENTS.map("/experiments/{}".format), edited({}, "by", "metric", "property", "phase")),
)


class Elements(HTMLParser):
    def handle_starttag(self, tag, attrs):
        assert ("id", "injected") not in attrs


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=json.dumps(CONFIG)) as worker:
        yield worker.admin
        assert worker.admin.get("/v1/config").json()["version"] == 1


def check_page(reply):
    assert reply.status_code < 500 and reply.headers["content-type"].startswith("text/html"), reply.text
    Elements().feed(reply.text)


@given(FORMS)
def test_any_form_gets_a_plan_or_a_refusal_in_which_its_text_stays_text(admin, request_):
    path, form = request_
    check_page(admin.post(path, data=form | {"step": "plan"}))


@given(QUERIES)
def test_so_does_any_search_or_query(admin, request_):
    path, query = request_
    check_page(admin.get(path, params=query))


@settings(max_examples=2 * settings().max_examples)
@given(
    st.tuples(st.just(experiment.update), st.just("drafted"), EXPERIMENTS.flatmap(experiment_forms))
    | st.tuples(st.just(metric.save), st.none(), METRIC_NAMES.flatmap(metric_forms))
)
def test_whatever_a_form_saves_a_config_file_can_state(edit):
    save, name, form = edit
    try:
        config = save(VERSION, name, experiment.Fields(form), **WHO).config
    except InvalidConfig:
        return
    assert canonical(load_config(to_yaml(config))) == canonical(config)
