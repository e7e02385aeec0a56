"""Halt, ramp, ship and roll back. A GET shows the plan, and a POST to the same address carries it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Depends, Path, Response
from fastapi.responses import RedirectResponse

from evenhand.bucketing import BUCKETS
from evenhand.errors import ErrorDetail, InvalidConfig, VersionConflict
from evenhand.formatting import show
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.allocation import size
from evenhand.versions.model import Version
from evenhand.versions.plan import Plan
from evenhand.versions.plan_rows import phase_row
from evenhand_service.api.dependencies import Service
from evenhand_service.api.routes.config import Editor, Newest
from evenhand_service.api.routes.launches import plan_shipping
from evenhand_service.api.schemas import MAX_REASON
from evenhand_service.dashboard.config_diff import differences
from evenhand_service.dashboard.routes.common import WRITES, Form, guarded_router, page
from evenhand_service.runtime.clock import now_ms

router = guarded_router()

_MAX_AUTHOR = 100


@dataclass(frozen=True)
class _Action:
    """The one edit behind both the plan that is shown and the change that is made."""

    template: str
    context: dict[str, object]
    edit: Callable[[Version, str, str], Version]
    """Takes the current version, the author and the reason."""
    planner: Callable[[Version], Plan] | None = None

    def show(self, current: Version, form: dict[str, str], *, stale: bool = False) -> Response:
        planned, changed, problems = None, [], []
        try:
            proposed = self.edit(current, "", "")
            planned = self.planner(current) if self.planner else ramp_and_ship.plan_edit(current, proposed)
            changed = list(differences(current.config, proposed.config))
        except InvalidConfig as error:
            problems = error.details
        return page(
            self.template,
            409 if stale else 200,
            **self.context,
            plan=planned,
            differences=changed,
            problems=problems,
            stale=stale,
            form=form,
            phase_row=phase_row,
        )


def _launch(
    runtime: Service,
    snapshot: Newest,
    name: str,
    verb: Literal["halt", "ramp", "ship"],
    traffic: str = "",
    arm: str = "",
) -> _Action:
    phase = edits.latest_phase(version := snapshot.version, name)
    if verb == "halt":
        return _Action(
            verb,
            {"phase": phase, "max_reason": MAX_REASON},
            lambda now, author, reason: edits.halt(now, name, author=author, reason=reason, now_ms=now_ms()),
        )
    if verb == "ship":
        arm = arm or phase.definition.arms[1].name
        return _Action(
            verb,
            {"phase": phase, "arm": arm},
            lambda now, author, _: ramp_and_ship.ship(now, name, arm, author=author, now_ms=now_ms()),
            lambda now: plan_shipping(runtime, now, name, arm),
        )
    allocation = version.allocations.get(phase.layer or "")
    most = phase.share + (size(allocation.free) / BUCKETS if allocation else 0)
    traffic = traffic or f"{100 * min(most, 2 * phase.share or most):.6g}"
    return _Action(
        verb,
        {"phase": phase, "traffic": traffic, "most": most},
        lambda now, author, _: ramp_and_ship.ramp(now, name, _share(traffic), author=author, now_ms=now_ms()),
    )


def _share(percentage: str) -> float:
    try:
        if 0 <= (number := float(percentage)) <= 100:
            return round(number / 100, 12)
    except ValueError:
        pass
    raise InvalidConfig(
        [ErrorDetail((), f"{show(percentage)} is not a percentage. Give a number from 0 to 100.")]
    )


def _rollback(runtime: Service, _: Newest, number: Annotated[int, Path(ge=1)]) -> _Action:
    earlier = runtime.config_sync.version(number)
    return _Action(
        "rollback",
        {"earlier": earlier},
        lambda now, author, _: edits.rollback(now, earlier, author=author, now_ms=now_ms()),
    )


def _confirm(runtime: Service, action: _Action, form: dict[str, str]) -> Response:
    """Commits only on top of the version that was planned. Otherwise it shows the plan as it now stands."""
    author, reason = form.get("author", "").strip()[:_MAX_AUTHOR], form.get("reason", "")[:MAX_REASON]
    editor = Editor(runtime, quote(author or "dashboard"), if_match=f'"{form.get("version", "")}"')
    try:
        done = editor.commit(lambda now: action.edit(now or edits.NOTHING, editor.author, reason))
    except VersionConflict:
        return action.show(runtime.config_sync.current or edits.NOTHING, form, stale=True)
    return RedirectResponse(f"/history/{done.version}", 303)


@router.get("/experiments/{name}/{verb}")
def plan_launch(action: Annotated[_Action, Depends(_launch)], snapshot: Newest) -> Response:
    return action.show(snapshot.version, {})


@router.post("/experiments/{name}/{verb}", dependencies=WRITES)
def confirm_launch(action: Annotated[_Action, Depends(_launch)], runtime: Service, form: Form) -> Response:
    return _confirm(runtime, action, form)


@router.get("/history/{number}/rollback")
def plan_rollback(action: Annotated[_Action, Depends(_rollback)], snapshot: Newest) -> Response:
    return action.show(snapshot.version, {})


@router.post("/history/{number}/rollback", dependencies=WRITES)
def confirm_rollback(
    action: Annotated[_Action, Depends(_rollback)], runtime: Service, form: Form
) -> Response:
    return _confirm(runtime, action, form)
