"""Halt, ramp, ship and roll back. A GET shows the plan, and a POST to the same address carries it out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Path, Response
from fastapi.responses import RedirectResponse

from evenhand.bucketing import BUCKETS
from evenhand.errors import ErrorDetail, InvalidConfig, VersionConflict
from evenhand.formatting import show
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.allocation import size
from evenhand.versions.model import EMPTY_VERSION, Version
from evenhand.versions.plan import Plan
from evenhand.versions.plan_rows import phase_row
from evenhand_service.api.dependencies import Who, Worker
from evenhand_service.api.routes.config import Newest, plan_shipping
from evenhand_service.api.schemas import MAX_REASON
from evenhand_service.dashboard.config_diff import differences
from evenhand_service.dashboard.routes.common import WRITES, Form, authenticated_router, editor_of, page
from evenhand_service.runtime.clock import now_ms

router = authenticated_router()


@dataclass(frozen=True)
class _Action:
    """One config edit, which is used both to show the plan and to commit the change."""

    template: str
    context: dict[str, object]
    edit: Callable[[Version, str, str], Version]
    """Takes the current version, the author and the reason."""
    planner: Callable[[Version], Plan] | None = None

    def show(self, current: Version, form: dict[str, str], *, stale: bool = False) -> Response:
        planned, changed, errors = None, [], []
        try:
            proposed = self.edit(current, "", "")
            planned = self.planner(current) if self.planner else ramp_and_ship.plan_edit(current, proposed)
            changed = list(differences(current.config, proposed.config))
        except InvalidConfig as error:
            errors = error.details
        return page(
            self.template,
            409 if stale else 200,
            **self.context,
            plan=planned,
            differences=changed,
            errors=errors,
            stale=stale,
            form=form,
            phase_row=phase_row,
        )


def _experiment_action(
    worker: Worker,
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
            lambda base, author, reason: edits.halt(
                base, name, author=author, reason=reason, now_ms=now_ms()
            ),
        )
    if verb == "ship":
        arm = arm or phase.definition.arms[1].name
        return _Action(
            verb,
            {"phase": phase, "arm": arm},
            lambda base, author, _: ramp_and_ship.ship(base, name, arm, author=author, now_ms=now_ms()),
            lambda base: plan_shipping(worker, base, name, arm),
        )
    allocation = version.allocations.get(phase.layer or "")
    most = phase.share + (size(allocation.free) / BUCKETS if allocation else 0)
    traffic = traffic or f"{100 * min(most, 2 * phase.share or most):.6g}"
    return _Action(
        verb,
        {"phase": phase, "traffic": traffic, "most": most},
        lambda base, author, _: ramp_and_ship.ramp(
            base, name, _share(traffic), author=author, now_ms=now_ms()
        ),
    )


def _share(percentage: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(percentage)) <= 100:
            return round(number / 100, 12)
    message = f"{show(percentage)} is not a percentage. Give a number from 0 to 100."
    raise InvalidConfig([ErrorDetail((), message)])


def _rollback(worker: Worker, _: Newest, number: Annotated[int, Path(ge=1)]) -> _Action:
    earlier = worker.config_sync.version(number)
    return _Action(
        "rollback",
        {"earlier": earlier},
        lambda base, author, _: edits.rollback(base, earlier, author=author, now_ms=now_ms()),
    )


def _confirm(worker: Worker, who: Who, action: _Action, form: dict[str, str]) -> Response:
    """Commits only if the config is still at the planned version. Otherwise it shows a fresh plan."""
    editor, reason = editor_of(worker, who, form), form.get("reason", "")[:MAX_REASON]
    try:
        done = editor.commit(lambda base: action.edit(base or EMPTY_VERSION, editor.author, reason))
    except VersionConflict:
        return action.show(worker.config_sync.current or EMPTY_VERSION, form, stale=True)
    return RedirectResponse(f"/history/{done.version}", 303)


@router.get("/experiments/{name}/{verb}")
def plan_action(action: Annotated[_Action, Depends(_experiment_action)], snapshot: Newest) -> Response:
    return action.show(snapshot.version, {})


@router.post("/experiments/{name}/{verb}", dependencies=WRITES)
def confirm_action(
    action: Annotated[_Action, Depends(_experiment_action)], worker: Worker, who: Who, form: Form
) -> Response:
    return _confirm(worker, who, action, form)


@router.get("/history/{number}/rollback")
def plan_rollback(action: Annotated[_Action, Depends(_rollback)], snapshot: Newest) -> Response:
    return action.show(snapshot.version, {})


@router.post("/history/{number}/rollback", dependencies=WRITES)
def confirm_rollback(
    action: Annotated[_Action, Depends(_rollback)], worker: Worker, who: Who, form: Form
) -> Response:
    return _confirm(worker, who, action, form)
