"""The route that lists the events that are arriving."""

from typing import Annotated

from fastapi import APIRouter, Query

from evenhand_service.api.dependencies import VIEWER, Worker
from evenhand_service.api.routes.config import Newest
from evenhand_service.results.arriving_events import ArrivingEvents, arriving_events
from evenhand_service.state.arriving_events import Span

router = APIRouter(tags=["Results"], dependencies=[VIEWER])


@router.get("/v1/event-types")
def get_event_types(
    worker: Worker,
    snapshot: Newest,
    span: Annotated[Span, Query(description="How far back, in event time.")] = "1d",
) -> ArrivingEvents:
    """The event types that are arriving, with their volumes and properties. It may wait a few seconds."""
    return arriving_events(worker.store, span, snapshot.version.version)
