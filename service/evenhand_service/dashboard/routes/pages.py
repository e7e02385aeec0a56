"""The read-only pages. They block, so FastAPI runs them in threads."""

from functools import partial
from itertools import islice
from typing import Annotated
from urllib.parse import urlencode

import orjson
from fastapi import Path, Query, Request, Response

from evenhand.assign.explanation import explain
from evenhand.config.model import DEFAULT_UNIT_TYPE, Config, Entry
from evenhand.errors import InvalidInput, InvalidMessage, NotFound
from evenhand.protocol.messages import ASSIGN_REQUEST, Arrival
from evenhand.versions.lifecycle import next_phase
from evenhand.versions.model import Phase, Version
from evenhand_service.api.dependencies import Worker
from evenhand_service.api.routes.config import Newest
from evenhand_service.dashboard.breakdown_choices import breakdown_choices
from evenhand_service.dashboard.config_diff import differences
from evenhand_service.dashboard.forms.plan_wording import experiment_facts
from evenhand_service.dashboard.routes.common import authenticated_router, page
from evenhand_service.dashboard.sample_requests import sample_commands
from evenhand_service.results.halt_wording import halt_reasons
from evenhand_service.results.reports import find_phase
from evenhand_service.results.ships import phases_with_ships, ship_in
from evenhand_service.results.tried_metrics import EXAMPLE, parse_tried
from evenhand_service.runtime.clock import now_ms

router = authenticated_router()

_VERSIONS_A_PAGE = 10
_UNIT = "unit."


@router.get("/experiments/{name}")
def experiment(
    request: Request,
    worker: Worker,
    snapshot: Newest,
    name: str,
    phase: Annotated[int | None, Query(ge=1)] = None,
    by: str | None = None,
    metric: str = "",
    typed: Annotated[str, Query(alias="property")] = "",
) -> Response:
    version = snapshot.version
    every = phases_with_ships(version, worker.config_sync.revisions())
    phases = [each for each in every if each.experiment == name]
    if not phases and (entry := next((e for e in version.config.entries() if e.name == name), None)):
        return page("unstarted", entry=entry, facts=experiment_facts(entry))
    by = f"property:{typed.strip()}" if typed.strip() else by
    read = partial(worker.results.report, version, name, phase, by, now_ms=now_ms(), polling=True)
    try:
        report, tried, error = read(tried=[metric]), list(parse_tried([metric])), None
    except NotFound:
        raise
    except InvalidInput as invalid:
        report, tried, error = read(), [], str(invalid)
    query = f"&{urlencode({'metric': metric})}" if tried else ""
    trying = {"text": metric, "names": tried, "error": error, "example": EXAMPLE, "query": query}
    choices = breakdown_choices(version, find_phase(version, name, phase))
    shown = next(each for each in phases if each.phase == report.phase)
    waits = report.status == "running" and not any(arm.units for arm in report.arms.values())
    return page(
        "experiment",
        report=report,
        choices=choices,
        version=version,
        phases=phases,
        shown=shown,
        halt_reasons=halt_reasons(shown) if shown.halt else [],
        trying=trying,
        facts=experiment_facts(Entry(name, shown.layer, shown.unit_type, shown.definition)),
        next_phase=None if report.status == "running" else next_phase(version, name),
        sample=_sample(request, worker, version, phases[-1]) if waits else None,
    )


def _sample(request: Request, worker: Worker, version: Version, phase: Phase) -> dict[str, str]:
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    origin = worker.settings.public_url or f"{scheme}://{request.url.netloc}"
    try:
        commands = sample_commands(version, phase, origin, needs_key=worker.settings.api_key is not None)
    except InvalidInput as error:
        return {"commands": "", "obstacle": str(error)}
    return {"commands": commands}


@router.get("/history")
def history(worker: Worker, snapshot: Newest, before: Annotated[int | None, Query(ge=2)] = None) -> Response:
    current = snapshot.version.version
    older = (each for each in worker.config_sync.revisions() if before is None or each.version < before)
    revisions = list(islice(older, _VERSIONS_A_PAGE))
    if not revisions:
        raise NotFound(f"The history has no version before {before}.")
    ships = {each.version: found.experiment for each in revisions if (found := ship_in(each))}
    phases = phases_with_ships(snapshot.version, worker.config_sync.revisions())
    conclusions = {phase.ship.version: phase.definition.conclusion for phase in phases if phase.ship}
    return page("history", revisions=revisions, current=current, ships=ships, conclusions=conclusions)


@router.get("/history/{number}")
def version(worker: Worker, snapshot: Newest, number: Annotated[int, Path(ge=1)]) -> Response:
    shown = worker.config_sync.version(number)
    before = worker.config_sync.version(number - 1).config if number > 1 else Config()
    changed = list(differences(before, shown.config))
    return page(
        "version",
        version=shown,
        differences=changed,
        shipped=ship_in(shown),
        current=snapshot.version.version,
    )


@router.get("/units")
def look_up(request: Request, snapshot: Newest, attributes: str = "") -> Response:
    config = snapshot.version.config
    kinds = [each.unit_type for each in (*config.layers.values(), config.holdout) if each]
    units = {kind: request.query_params.get(_UNIT + kind, "") for kind in kinds or [DEFAULT_UNIT_TYPE]}
    explanation, error = None, None
    if given := {kind: unit for kind, unit in units.items() if unit}:
        try:
            body = orjson.dumps({"units": given, "attributes": orjson.loads(attributes.strip() or "{}")})
            parsed = ASSIGN_REQUEST.parse(body, Arrival(now_ms(), snapshot.version))
            explanation = explain(snapshot, parsed["units"], parsed["attributes"], None)
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            error = 'The attributes are not JSON. Write them as in {"country": "DE", "premium": true}.'
        except InvalidMessage as invalid:
            error = " ".join(detail.message for detail in invalid.details)
    targeted = sorted({name for entry in config.entries() for name in entry.definition.targeting})
    return page(
        "units",
        422 if error else 200,
        units=units,
        attributes=attributes,
        targeted=targeted,
        trimmed=urlencode(
            {_UNIT + kind: unit.strip() for kind, unit in units.items()} | {"attributes": attributes}
        ),
        explanation=explanation,
        error=error,
    )
