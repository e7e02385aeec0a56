"""The routes that list experiments and return their reports."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from evenhand.versions.model import Version
from evenhand_analysis.report.model import Report
from evenhand_service.api.dependencies import VIEWER, Worker
from evenhand_service.api.routes.config import Newest
from evenhand_service.results.overview import Listing, list_experiments
from evenhand_service.results.search import Filters
from evenhand_service.runtime.clock import now_ms

router = APIRouter(tags=["Results"], dependencies=[VIEWER])


class Experiments(BaseModel):
    experiments: list[Listing]


@router.get("/v1/experiments")
def get_experiments(worker: Worker, snapshot: Newest, filters: Annotated[Filters, Query()]) -> Experiments:
    """Every experiment that passes the filters, past ones too, and where it stands."""
    return Experiments(experiments=filters.select(listings_of(worker, snapshot.version)))


def listings_of(worker: Worker, version: Version) -> list[Listing]:
    completeness = worker.results.completeness(now_ms())
    return list_experiments(worker.store, version, completeness, worker.config_sync.revisions())


@router.get("/v1/experiments/{name}/results")
def get_results(
    worker: Worker,
    snapshot: Newest,
    name: str,
    phase: Annotated[int | None, Query(ge=1, description="The latest by default.")] = None,
    by: Annotated[
        str | None,
        Query(description="A dimension, property:NAME, date, days_since_exposure or experiment:NAME."),
    ] = None,
    metric: Annotated[
        list[str] | None, Query(description="A metric to try without applying it, as `NAME: {...}` in YAML.")
    ] = None,
) -> Report:
    """The verdict, health checks and metrics of one phase. It may wait a few seconds for history."""
    return worker.results.report(
        snapshot.version, name, phase=phase, by=by, tried=metric or (), now_ms=now_ms()
    )
