"""The routes for the config: apply, plan, history, rollback, halt, ship and explain.

They block, so FastAPI runs them in threads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from evenhand.assign import explanation
from evenhand.assign.engine import Snapshot
from evenhand.config.loading import ConfigFile, decode, load_file, with_lines
from evenhand.config.model import Config
from evenhand.formatting import show
from evenhand.protocol.messages import ASSIGN_REQUEST, Arrival
from evenhand.protocol.parsing import Parser
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.apply_file import Applied, apply_file
from evenhand.versions.model import EMPTY_VERSION, Version
from evenhand.versions.plan import Plan, plan
from evenhand_service.api.current_snapshot import NO_CONFIG
from evenhand_service.api.dependencies import EDITOR, VIEWER, Author, Body, Who, Worker
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.schemas import (
    Committed,
    HaltRequest,
    History,
    Revision,
    RollbackRequest,
    ShipRequest,
)
from evenhand_service.people.owners import check_change, refusals
from evenhand_service.results.power_warnings import power_warnings
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import StoreUnavailable

router = APIRouter(tags=["Config"], dependencies=[VIEWER])

_HALT, _ROLLBACK = Parser(TypeAdapter(HaltRequest)), Parser(TypeAdapter(RollbackRequest))
_SHIP = Parser(TypeAdapter(ShipRequest))
_FILE = RequestBody(TypeAdapter(Config), ("application/json", "application/yaml"))
BODIES = {
    "apply_config": _FILE,
    "plan_config": _FILE,
    "roll_back": RequestBody(_ROLLBACK.adapter),
    "halt": RequestBody(_HALT.adapter, required=False),
    "ship": RequestBody(_SHIP.adapter),
    "plan_ship": RequestBody(_SHIP.adapter),
    "explain": RequestBody(ASSIGN_REQUEST.adapter),
}
_CONFIG_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Config, "description": "The config, with its `version` and each experiment's `buckets`."}
}


def newest(worker: Worker) -> Snapshot:
    """Refreshes first, so that a config applied through one worker can be read at once from any other."""
    try:
        worker.current.refresh()
    except StoreUnavailable:
        if worker.current.snapshot is None:
            raise
    if worker.current.snapshot is None:
        raise HttpProblem(404, "no_config", NO_CONFIG)
    return worker.current.snapshot


Newest = Annotated[Snapshot, Depends(newest)]


@dataclass
class Editor:
    """Commits config edits with the request's author and If-Match precondition.

    Every edit by a person or a token passes through `commit`, which is where owners are enforced.
    """

    worker: Worker
    principal: Who
    author: Author
    if_match: Annotated[str, Header(description="Change nothing unless this is the version.")] = "*"

    def apply(self, current: Version | None, file: ConfigFile) -> Applied:
        return apply_file(current, file, self.worker.config_sync.history, author=self.author, now_ms=now_ms())

    def edit(self, edit: Callable[..., Version]) -> Committed:
        """Commit an edit that takes the current version, `author` and `now_ms`, such as `edits.halt`."""
        return self.commit(
            lambda current: edit(current or EMPTY_VERSION, author=self.author, now_ms=now_ms())
        )

    def commit(self, edit: Callable[[Version | None], Version]) -> Committed:
        changed = False

        def attempt(current: Version | None) -> Version:
            nonlocal changed
            proposed = edit(current)
            check_change(self.principal, current, proposed)
            changed = proposed is not current
            return proposed

        version = self.worker.config_sync.commit(attempt, expected=self._expected())
        self.worker.current.compile()
        wanted = {entry.name for entry in version.config.entries() if entry.definition.status == "running"}
        halted = [name for name, phase in version.latest_phases.items() if name in wanted and phase.halt]
        return Committed(**dict(Revision.of(version)), changed=changed, halted=halted)

    def _expected(self) -> int | None:
        if self.if_match == "*":
            return None
        if match := re.fullmatch(r'(?:W/)?"?([0-9]{1,18})"?', self.if_match):
            return int(match[1])
        detail = f'If-Match must be one version, such as the ETag "3". Got {show(self.if_match)}.'
        raise HttpProblem(412, "version_conflict", detail)


Editing = Annotated[Editor, Depends()]


@router.get("/v1/config", responses=_CONFIG_RESPONSES)
def get_config(snapshot: Newest) -> Response:
    """The applied config. It can be edited and sent back."""
    return _config_response(snapshot.version)


@router.put("/v1/config", dependencies=[EDITOR])
def apply_config(editor: Editing, body: Body, response: Response) -> Committed:
    """Apply what a config changes from the last one applied, or from the `version` that it states.

    An edit that is unsafe within a phase, or conflicts with one made outside the file, gets 409.
    """
    text = decode(body)
    file = load_file(text)
    standing: list[str] = []

    def edit(current: Version | None) -> Version:
        applied = editor.apply(current, file)
        standing[:] = applied.standing
        return applied.version

    with with_lines(text):
        done = editor.commit(edit)
    done.standing = standing
    response.headers["etag"] = f'"{done.version}"'
    return done


@router.post("/v1/config/plan")
def plan_config(worker: Worker, editor: Editing, body: Body) -> Plan:
    """What applying this config would do. Nothing changes."""
    text = decode(body)
    file = load_file(text)
    current = worker.config_sync.refresh()
    with with_lines(text):
        applied = editor.apply(current, file)
    planned = plan(current, applied.version)
    planned.settings.extend(applied.settled)
    planned.standing.extend(applied.standing)
    if editor.principal.has("editor"):
        reasons = refusals(editor.principal, current, applied.version)
        planned.warnings.extend(f"This would be refused. {reason}" for reason in reasons)
    if current:
        planned.warnings.extend(
            power_warnings(current, applied.version, worker.results, worker.config_sync.version, now_ms())
        )
    return planned


@router.get("/v1/config/history")
def list_versions(worker: Worker, _: Newest) -> History:
    """Every apply, halt and rollback."""
    versions = [Revision.of(each) for each in worker.config_sync.revisions()]
    return History(versions=versions[::-1])


@router.get("/v1/config/history/{version}", responses=_CONFIG_RESPONSES)
def get_version(worker: Worker, _: Newest, version: Annotated[int, Path(ge=1)]) -> Response:
    """The config as it was."""
    return _config_response(worker.config_sync.version(version))


@router.post("/v1/config/rollback", dependencies=[EDITOR])
def roll_back(editor: Editing, _: Newest, body: Body) -> Committed:
    """Restore an earlier config as a new version. Phases that have ended stay ended."""
    earlier = editor.worker.config_sync.version(_ROLLBACK.parse(body).version)
    return editor.edit(partial(edits.rollback, earlier=earlier))


@router.post("/v1/experiments/{name}/halt", dependencies=[EDITOR])
def halt(editor: Editing, name: str, body: Body) -> Committed:
    """End the running phase at once, and serve its units the defaults."""
    return editor.edit(partial(edits.halt, experiment=name, reason=_HALT.parse(body or b"{}").reason))


@router.post("/v1/experiments/{name}/ship", dependencies=[EDITOR])
def ship(editor: Editing, name: str, body: Body) -> Committed:
    """Make an arm's params its layer's defaults, and stop the experiment."""
    return editor.edit(partial(ramp_and_ship.ship, experiment=name, arm=_SHIP.parse(body).arm))


@router.post("/v1/experiments/{name}/ship/plan")
def plan_ship(worker: Worker, snapshot: Newest, name: str, body: Body) -> Plan:
    """What shipping an arm would do, and whether the verdict backs it. Nothing changes."""
    return plan_shipping(worker, snapshot.version, name, _SHIP.parse(body).arm)


def plan_shipping(worker: Worker, version: Version, name: str, arm: str) -> Plan:
    planned = ramp_and_ship.plan_shipping(version, name, arm)
    report = worker.results.report(version, name, now_ms=now_ms())
    if arm in (report.control, report.verdict.arm):
        return planned
    warning = f"The verdict is not to ship {arm}. {report.verdict.reason}"
    return planned.model_copy(update={"warnings": [warning, *planned.warnings]})


@router.post("/v1/explain")
def explain(snapshot: Newest, body: Body) -> explanation.Explanation:
    """Why an assign request gets its answer. Nothing is logged."""
    request = ASSIGN_REQUEST.parse(body, Arrival(now_ms(), snapshot.version))
    return explanation.explain(
        snapshot, request["units"], request.get("attributes", {}), request.get("layers")
    )


def _config_response(version: Version) -> Response:
    return JSONResponse(version.as_file(), headers={"etag": f'"{version.version}"'})
