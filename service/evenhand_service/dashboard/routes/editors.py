"""The pages with long forms: an experiment, its conclusion, a metric, and the whole config.

Each form holds the version at which it was `opened`. Only what was changed since is applied, so a form that
has been open for long does not undo the edits of others.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Response

from evenhand.config.loading import load_config, with_lines
from evenhand.config.yaml_writer import to_yaml
from evenhand.errors import ErrorDetail, InvalidConfig, NotFound
from evenhand.formatting import show, suggest
from evenhand.versions import lifecycle
from evenhand.versions.model import Version
from evenhand_service.api.routes.config import Newest
from evenhand_service.dashboard.forms import experiment, metric, rules, sizing
from evenhand_service.dashboard.forms.fields import Fields
from evenhand_service.dashboard.forms.refusal_wording import room_for
from evenhand_service.dashboard.routes.changes import Change, Changes
from evenhand_service.dashboard.routes.common import (
    ADMIN_READS,
    ADMIN_WRITES,
    WRITES,
    Form,
    authenticated_router,
    page,
)
from evenhand_service.results.tried_metrics import parse_tried

router = authenticated_router()

_METRICS = "/config/metrics"


def _rebased(
    typed: Fields, opened: Fields, now: Fields, groups: Sequence[str], labels: Mapping[str, str]
) -> tuple[Fields, list[str]]:
    """The typed changes laid over the present values, and a warning for each that replaces another's."""
    mine, theirs = typed.differing(opened, groups), now.differing(opened, groups)
    clashes = typed.differing(now, (name for name in mine if name in theirs))
    warnings = [
        f"{labels[name]} was changed after you opened this form. Yours replaces it." for name in clashes
    ]
    return typed.taking(now, (name for name in theirs if name not in mine)), warnings


def _experiment(changes: Changes, name: str | None, current: Version, fields: Fields) -> Change:
    warnings: list[str] = []
    if name is None:
        fields = fields if fields["opened"] else experiment.blank(current, fields["layer"])
    else:
        now = experiment.to_fields(lifecycle.find(current, name))
        opened = now
        with suppress(NotFound):
            opened = experiment.to_fields(lifecycle.find(changes.earlier(fields["opened"], current), name))
        typed = fields if fields["opened"] else now
        fields, warnings = _rebased(typed, opened, now, experiment.GROUPS, experiment.LABELS)
    fields = fields.with_rows_edited(experiment.BLANK_ROWS)
    context = {
        "name": name,
        "fields": fields,
        "form": experiment,
        "tests": rules.TESTS,
        "described": metric.described,
        "room": room_for(current, fields["layer"], name or ""),
        "outlook": sizing.outlook(fields, current.config.metrics),
    }
    if name is None:
        edit = partial(experiment.create, current, fields)
        return Change("experiment_form", context, edit, "/", f"/experiments/{fields['name']}")
    edit, path = partial(experiment.update, current, name, fields), f"/experiments/{name}"
    return Change("experiment_form", context, edit, path, path, warnings=warnings)


def _conclusion(changes: Changes, name: str, current: Version, fields: Fields) -> Change:
    def written(version: Version) -> Fields:
        return Fields({"conclusion": lifecycle.find(version, name).definition.conclusion})

    now, warnings = written(current), list[str]()
    if fields["opened"]:
        opened = written(changes.earlier(fields["opened"], current))
        fields, warnings = _rebased(fields, opened, now, ["conclusion"], experiment.LABELS)
    else:
        fields = now
    edit = partial(lifecycle.update, current, name, {"conclusion": fields["conclusion"]})
    path = f"/experiments/{name}"
    return Change("conclude", {"name": name, "fields": fields}, edit, path, path, warnings=warnings)


def _metric(changes: Changes, name: str | None, current: Version, fields: Fields) -> Change:
    warnings, metrics = list[str](), current.config.metrics
    if name is None and not fields["opened"]:
        tried = parse_tried([fields["tried"]])
        chosen = fields["name"] if fields["name"] in tried else next(iter(tried), None)
        fields = metric.to_fields(tried[chosen]) | {"name": chosen} if chosen else metric.BLANK
    elif name is not None:
        if name not in metrics:
            raise NotFound(f"No metric is named {show(name)}. {suggest(name, metrics)}")
        now = metric.to_fields(metrics[name])
        opened = changes.earlier(fields["opened"], current).config.metrics.get(name, metrics[name])
        typed = fields if fields["opened"] else now
        fields, warnings = _rebased(typed, metric.to_fields(opened), now, metric.GROUPS, metric.LABELS)
    fields = fields.with_rows_edited(metric.BLANK_ROWS)
    context = {"name": name, "fields": fields, "form": metric, "tests": rules.TESTS}
    edit = partial(metric.save, current, name, fields)
    return Change("metric_form", context, edit, _METRICS, _METRICS, warnings=warnings)


def _config(changes: Changes, current: Version, fields: Fields) -> Change:
    opened = changes.earlier(fields["opened"], current)
    # Lines are counted in the text as typed, and a final line break can belong to a value.
    text = fields.verbatim("text") if fields["opened"] else to_yaml(current.config)

    def edit(**who: Any) -> Version:
        with with_lines(text):
            return lifecycle.replace_config(current, opened, load_config(text), **who)

    def as_written(error: InvalidConfig, _: Version) -> list[ErrorDetail]:
        return [ErrorDetail(("text",), str(detail)) for detail in error.details]

    return Change("config", {"text": text, "opened": opened.version}, edit, "/", reword=as_written)


@router.get("/new")
def new_experiment(changes: Changes) -> Response:
    return changes.get(partial(_experiment, changes, None), planned=False)


@router.post("/new", dependencies=WRITES)
def create_experiment(changes: Changes, form: Form) -> Response:
    return changes.post(partial(_experiment, changes, None), form)


@router.get("/experiments/{name}/edit")
def open_experiment(changes: Changes, name: str) -> Response:
    return changes.get(partial(_experiment, changes, name), planned=False)


@router.post("/experiments/{name}/edit", dependencies=WRITES)
def edit_experiment(changes: Changes, name: str, form: Form) -> Response:
    return changes.post(partial(_experiment, changes, name), form)


@router.get("/experiments/{name}/conclude")
def open_conclusion(changes: Changes, name: str) -> Response:
    return changes.get(partial(_conclusion, changes, name), planned=False)


@router.post("/experiments/{name}/conclude", dependencies=WRITES)
def conclude(changes: Changes, name: str, form: Form) -> Response:
    return changes.post(partial(_conclusion, changes, name), form)


@router.get(_METRICS)
def list_metrics(snapshot: Newest) -> Response:
    return page("metric_list", version=snapshot.version, described=metric.described)


@router.get("/config/new-metric")
def new_metric(changes: Changes) -> Response:
    return changes.get(partial(_metric, changes, None), planned=False)


@router.post("/config/new-metric", dependencies=WRITES)
def define_metric(changes: Changes, form: Form) -> Response:
    return changes.post(partial(_metric, changes, None), form)


@router.get(_METRICS + "/{name}")
def open_metric(changes: Changes, name: str) -> Response:
    return changes.get(partial(_metric, changes, name), planned=False)


@router.post(_METRICS + "/{name}", dependencies=WRITES)
def edit_metric(changes: Changes, name: str, form: Form) -> Response:
    return changes.post(partial(_metric, changes, name), form)


@router.get("/config", dependencies=ADMIN_READS)
def open_config(changes: Changes) -> Response:
    return changes.get(partial(_config, changes), planned=False)


@router.post("/config", dependencies=ADMIN_WRITES)
def edit_config(changes: Changes, form: Form) -> Response:
    return changes.post(partial(_config, changes), form)
