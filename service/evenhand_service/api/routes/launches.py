"""Shipping an arm."""

from fastapi import APIRouter
from pydantic import TypeAdapter

from evenhand.config.fields import Model, Name
from evenhand.protocol.parsing import Parser
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.model import Version
from evenhand.versions.plan import Plan
from evenhand_service.api.dependencies import ADMIN, Body, Service
from evenhand_service.api.openapi import RequestBody
from evenhand_service.api.routes.config import Editing, Newest
from evenhand_service.api.schemas import Committed
from evenhand_service.runtime.clock import now_ms

router = APIRouter(tags=["Config"], dependencies=[ADMIN])


class ShipRequest(Model):
    arm: Name


_SHIP = Parser(TypeAdapter(ShipRequest))
BODIES = dict.fromkeys(("ship", "plan_ship"), RequestBody(_SHIP.adapter))


@router.post("/v1/experiments/{name}/ship")
def ship(editor: Editing, name: str, body: Body) -> Committed:
    """Make an arm's params its layer's defaults, and stop the experiment."""
    arm = _SHIP.parse(body).arm
    return editor.commit(
        lambda now: ramp_and_ship.ship(now or edits.NOTHING, name, arm, author=editor.author, now_ms=now_ms())
    )


@router.post("/v1/experiments/{name}/ship/plan")
def plan_ship(runtime: Service, snapshot: Newest, name: str, body: Body) -> Plan:
    """What shipping an arm would do, and whether the verdict backs it. Nothing changes."""
    return plan_shipping(runtime, snapshot.version, name, _SHIP.parse(body).arm)


def plan_shipping(runtime: Service, version: Version, name: str, arm: str) -> Plan:
    planned = ramp_and_ship.plan_shipping(version, name, arm)
    report = runtime.results.report(version, name, now_ms=now_ms())
    if arm in (report.control, report.verdict.arm):
        return planned
    doubt = f"The verdict is not to ship {arm}. {report.verdict.reason}"
    return planned.model_copy(update={"warnings": [doubt, *planned.warnings]})
