"""The steps of an experiment's life that take one choice or none, and the rollback."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Path, Response

from evenhand.errors import NotFound, UnsafeEdit
from evenhand.formatting import show, suggest
from evenhand.versions import edits, lifecycle, ramp_and_ship
from evenhand.versions.model import Version
from evenhand_service.api.dependencies import Worker
from evenhand_service.api.routes.config import Newest, plan_shipping
from evenhand_service.api.schemas import MAX_REASON
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.dashboard.forms import experiment, values
from evenhand_service.dashboard.forms.fields import Fields, Reader
from evenhand_service.dashboard.forms.refusal_wording import room_for
from evenhand_service.dashboard.routes.changes import Change, Changes, Propose
from evenhand_service.dashboard.routes.common import WRITES, Form, authenticated_router

router = authenticated_router()


def _halt(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    arm = fields["arm"]
    context = {"phase": edits.latest_phase(current, name), "arm": arm, "max_reason": MAX_REASON}
    halt = partial(edits.remove_arm, arm=arm) if arm else partial(edits.halt)
    edit = partial(halt, current, name, reason=fields["reason"][:MAX_REASON])
    return Change("halt", context, edit, f"/experiments/{name}")


def _ramp(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    phase = edits.latest_phase(current, name)
    most = room_for(current, phase.layer or "", name)
    fields |= {"traffic": fields["traffic"] or values.percent_text(min(most, 2 * phase.share or most))}

    def edit(**who: Any) -> Version:
        reader = Reader(fields)
        traffic = reader.required("traffic", "Traffic", experiment.read_traffic) or 0
        reader.finish()
        return ramp_and_ship.ramp(current, name, traffic, **who)

    return Change("ramp", {"phase": phase, "most": most, "fields": fields}, edit, f"/experiments/{name}")


def _pause(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    context = {"phase": edits.latest_phase(current, name), "max_reason": MAX_REASON}
    edit = partial(edits.pause_ramp, current, name, reason=fields["reason"][:MAX_REASON])
    return Change("pause", context, edit, f"/experiments/{name}", f"/experiments/{name}")


def _resume(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    context, edit = {"phase": edits.latest_phase(current, name)}, partial(edits.resume_ramp, current, name)
    return Change("resume", context, edit, f"/experiments/{name}", f"/experiments/{name}")


def _ship(worker: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    phase = edits.latest_phase(current, name)
    arm = fields["arm"] or phase.definition.arms[1].name
    edit = partial(ramp_and_ship.ship, current, name, arm, versions=worker.config_sync.version)
    planner = partial(plan_shipping, worker, current, name, arm)
    return Change("ship", {"phase": phase, "arm": arm}, edit, f"/experiments/{name}", planner=planner)


def _stop(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    context = {"phase": edits.latest_phase(current, name)}
    return Change("stop", context, partial(lifecycle.stop, current, name), f"/experiments/{name}")


def _start(_: WorkerState, name: str, current: Version, fields: Fields, *, again: bool = False) -> Change:
    """A restart's address names the new phase, so that going back to it cannot begin yet another."""
    changes = lifecycle.starting(current, name)

    def edit(**who: Any) -> Version:
        latest = current.phase(name)
        if again and latest and fields["phase"] not in ("", str(changes["phase"])):
            raise UnsafeEdit.of(f"{name} has been restarted already, and is in phase {latest.phase}.")
        if latest and not again:
            raise UnsafeEdit.of(f"{name} has been started already.")
        return lifecycle.update(current, name, changes, **who)

    context = {"entry": lifecycle.find(current, name), "again": again}
    return Change("start", context, edit, f"/experiments/{name}", f"/experiments/{name}")


def _delete(_: WorkerState, name: str, current: Version, fields: Fields) -> Change:
    return Change("delete", {"name": name}, partial(_delete_if_present, current, name), "/")


def _delete_if_present(current: Version, name: str, **who: Any) -> Version:
    try:
        return lifecycle.delete_draft(current, name, **who)
    except NotFound as error:
        raise UnsafeEdit.of(str(error)) from None


_VERBS: dict[str, Callable[[WorkerState, str, Version, Fields], Change]] = {
    "start": _start,
    "ramp": _ramp,
    "pause": _pause,
    "resume": _resume,
    "halt": _halt,
    "stop": _stop,
    "restart": partial(_start, again=True),
    "ship": _ship,
    "delete": _delete,
}


def _step(worker: Worker, _: Newest, name: str, verb: str) -> Propose:
    if verb not in _VERBS:
        raise NotFound(f"An experiment has no page {show(verb)}. {suggest(verb, _VERBS)}")
    return partial(_VERBS[verb], worker, name)


def _rollback(worker: Worker, _: Newest, number: Annotated[int, Path(ge=1)]) -> Propose:
    earlier = worker.config_sync.version(number)
    return lambda current, _: Change(
        "rollback", {"earlier": earlier}, partial(edits.rollback, current, earlier), "/history"
    )


@router.get("/experiments/{name}/{verb}")
def plan_action(propose: Annotated[Propose, Depends(_step)], changes: Changes) -> Response:
    return changes.get(propose)


@router.post("/experiments/{name}/{verb}", dependencies=WRITES)
def confirm_action(propose: Annotated[Propose, Depends(_step)], changes: Changes, form: Form) -> Response:
    return changes.post(propose, form)


@router.get("/history/{number}/rollback")
def plan_rollback(propose: Annotated[Propose, Depends(_rollback)], changes: Changes) -> Response:
    return changes.get(propose)


@router.post("/history/{number}/rollback", dependencies=WRITES)
def confirm_rollback(
    propose: Annotated[Propose, Depends(_rollback)], changes: Changes, form: Form
) -> Response:
    return changes.post(propose, form)
