"""The routes for the config: apply, plan, pull, history, rollback, halt, pause, ship and explain.

They block, so FastAPI runs them in threads.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from evenhand.assign import explanation
from evenhand.assign.engine import Snapshot
from evenhand.config.loading import ConfigFile, decode, load_file, with_lines
from evenhand.config.model import Config
from evenhand.config.yaml_writer import concise
from evenhand.formatting import show
from evenhand.protocol.messages import ASSIGN_REQUEST, Arrival
from evenhand.protocol.parsing import Parser
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.apply_file import Applied, apply_file
from evenhand.versions.model import EMPTY_VERSION, Version
from evenhand.versions.plan import Plan, plan
from evenhand.versions.pull import pull
from evenhand_service.api.dependencies import EDITOR, VIEWER, Author, Body, Who, Worker
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.schemas import (
    Committed,
    HaltRequest,
    History,
    PauseRequest,
    Pulled,
    Revision,
    RollbackRequest,
    ShipRequest,
)
from evenhand_service.people.owners import check_change, refusals
from evenhand_service.results.power_warnings import power_warnings
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import NO_CONFIG
from evenhand_service.state.stores import StoreUnavailable

router = APIRouter(tags=["Config"], dependencies=[VIEWER])

_HALT, _ROLLBACK = Parser(TypeAdapter(HaltRequest)), Parser(TypeAdapter(RollbackRequest))
_SHIP, _PAUSE = Parser(TypeAdapter(ShipRequest)), Parser(TypeAdapter(PauseRequest))
_FILE = RequestBody(TypeAdapter(Config), ("application/json", "application/yaml"))
BODIES = {
    "apply_config": _FILE,
    "plan_config": _FILE,
    "pull_config": replace(_FILE, required=False),
    "roll_back": RequestBody(_ROLLBACK.adapter),
    "halt": RequestBody(_HALT.adapter, required=False),
    "pause_ramp": RequestBody(_PAUSE.adapter, required=False),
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

    def apply(self, current: Version | None, file: ConfigFile, layers: Sequence[str] = ()) -> Applied:
        history = self.worker.config_sync.history
        return apply_file(current, file, history, author=self.author, now_ms=now_ms(), layers=layers)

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
        return Committed(**dict(Revision.of(version)), changed=changed, halted=_halted(version))

    def _expected(self) -> int | None:
        if self.if_match == "*":
            return None
        if match := re.fullmatch(r'(?:W/)?"?([0-9]{1,18})"?', self.if_match):
            return int(match[1])
        detail = f'If-Match must be one version, such as the ETag "3". Got {show(self.if_match)}.'
        raise HttpProblem(412, "version_conflict", detail)


Editing = Annotated[Editor, Depends()]
Layers = Annotated[
    list[str], Query(alias="layer", default_factory=list, description="Only this layer of the config.")
]


@router.get("/v1/config", responses=_CONFIG_RESPONSES)
def get_config(snapshot: Newest) -> Response:
    """The applied config. It can be edited and sent back."""
    return _config_response(snapshot.version)


@router.put("/v1/config", dependencies=[EDITOR])
def apply_config(editor: Editing, body: Body, response: Response, layers: Layers) -> Committed:
    """Apply what a config changes from the last one applied, or from the `version` that it states.

    An edit that is unsafe within a phase, or conflicts with one made outside the file, gets 409.
    """
    text = decode(body)
    file = load_file(text, checked=not layers)
    standing: list[str] = []
    skipped: list[str] = []

    def edit(current: Version | None) -> Version:
        applied = editor.apply(current, file, layers)
        standing[:], skipped[:] = applied.standing, applied.skipped
        return applied.version

    with with_lines(text):
        done = editor.commit(edit)
    done.standing, done.skipped = standing, skipped
    response.headers["etag"] = f'"{done.version}"'
    return done


@router.post("/v1/config/plan")
def plan_config(worker: Worker, editor: Editing, body: Body, layers: Layers) -> Plan:
    """What applying this config would do. Nothing changes."""
    text = decode(body)
    file = load_file(text, checked=not layers)
    current = worker.config_sync.refresh()
    with with_lines(text):
        applied = editor.apply(current, file, layers)
    planned = plan(current, applied.version if applied.changed or not current else current)
    planned.settings.extend(applied.settled if applied.changed else ())
    planned.warnings.extend(applied.skipped)
    planned.standing.extend(applied.standing)
    if editor.principal.has("editor"):
        planned.refusals.extend(refusals(editor.principal, current, applied.version))
    if current:
        planned.warnings.extend(
            power_warnings(current, applied.version, worker.results, worker.config_sync.version, now_ms())
        )
    return planned


@router.post("/v1/config/pull")
def pull_config(editor: Editing, snapshot: Newest, body: Body, layers: Layers, force: bool = False) -> Pulled:
    """This config with the changes made outside it, or without a body the current one. Nothing changes.

    A value that both changed gets 409, unless `force` is given, which takes the server's.
    """
    text, current, history = decode(body), snapshot.version, editor.worker.config_sync.history
    file = load_file(text, checked=False) if body else None
    with with_lines(text):
        pulled = pull(current, file, history, author=editor.author, layers=layers, force=force)
    return Pulled(
        version=current.version,
        config=concise(pulled.file.config),
        stated_version=pulled.file.version,
        changes=pulled.changes,
        unapplied=pulled.unapplied,
        halted=_halted(current),
    )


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
    """End the running phase at once, and serve its units the defaults. Or remove one arm of a bandit."""
    request = _HALT.parse(body or b"{}")
    edit = partial(edits.remove_arm, arm=request.arm) if request.arm else partial(edits.halt)
    return editor.edit(partial(edit, experiment=name, reason=request.reason))


@router.post("/v1/experiments/{name}/ramp/pause", dependencies=[EDITOR])
def pause_ramp(editor: Editing, name: str, body: Body) -> Committed:
    """Keep a ramp at its present traffic. Guardrails can still halt the experiment."""
    return editor.edit(partial(edits.pause_ramp, experiment=name, reason=_PAUSE.parse(body or b"{}").reason))


@router.post("/v1/experiments/{name}/ramp/resume", dependencies=[EDITOR])
def resume_ramp(editor: Editing, name: str) -> Committed:
    """Let a paused ramp go on. A step that fell due meanwhile is taken at once."""
    return editor.edit(partial(edits.resume_ramp, experiment=name))


@router.post("/v1/experiments/{name}/ship", dependencies=[EDITOR])
def ship(editor: Editing, name: str, body: Body) -> Committed:
    """Make an arm's params its layer's defaults, and stop the experiment."""
    arm, versions = _SHIP.parse(body).arm, editor.worker.config_sync.version
    return editor.edit(partial(ramp_and_ship.ship, experiment=name, arm=arm, versions=versions))


@router.post("/v1/experiments/{name}/ship/plan")
def plan_ship(worker: Worker, snapshot: Newest, name: str, body: Body) -> Plan:
    """What shipping an arm would do, and whether the verdict backs it. Nothing changes."""
    return plan_shipping(worker, snapshot.version, name, _SHIP.parse(body).arm)


def plan_shipping(worker: Worker, version: Version, name: str, arm: str) -> Plan:
    planned = ramp_and_ship.plan_shipping(version, name, arm, worker.config_sync.version)
    report = worker.results.report(version, name, now_ms=now_ms())
    is_status_quo = arm == report.control and not version.latest_phases[name].draws_per_request
    if is_status_quo or arm == report.verdict.arm:
        return planned
    warning = f"The verdict is not to ship {arm}. {report.verdict.reason}"
    return planned.model_copy(update={"warnings": [warning, *planned.warnings]})


@router.post("/v1/explain")
def explain(snapshot: Newest, body: Body) -> explanation.Explanation:
    """Why an assign request gets its answer. Nothing is logged."""
    request = ASSIGN_REQUEST.parse(body, Arrival(now_ms(), snapshot.version))
    return explanation.explain(
        snapshot, request["units"], request.get("attributes", {}), request.get("layers"), request.get("id")
    )


def _halted(version: Version) -> list[str]:
    wanted = {entry.name for entry in version.config.entries() if entry.definition.status == "running"}
    return [name for name, phase in version.latest_phases.items() if name in wanted and phase.halt]


def _config_response(version: Version) -> Response:
    return JSONResponse(version.as_file(), headers={"etag": f'"{version.version}"'})
