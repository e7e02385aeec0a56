"""Experiments and their reports."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from evenhand.errors import NotFound
from evenhand_analysis.report.model import Report
from evenhand_service.api.dependencies import ADMIN, Service
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.routes.config import Newest
from evenhand_service.results import overview
from evenhand_service.results.overview import list_experiments
from evenhand_service.runtime.clock import now_ms

router = APIRouter(tags=["Results"], dependencies=[ADMIN])


class Experiments(BaseModel):
    experiments: list[overview.Listing]


@router.get("/v1/experiments")
def get_experiments(runtime: Service, snapshot: Newest) -> Experiments:
    """Every experiment, and where it stands."""
    coverage = runtime.results.coverage(now_ms())
    return Experiments(experiments=list_experiments(runtime.store, snapshot.version, coverage))


@router.get("/v1/experiments/{name}/results")
def get_results(
    runtime: Service,
    snapshot: Newest,
    name: str,
    phase: Annotated[int | None, Query(ge=1, description="The latest by default.")] = None,
    by: Annotated[str | None, Query(description="A declared dimension to break the results down by.")] = None,
) -> Report:
    """The verdict, health checks and metrics of one phase."""
    try:
        return runtime.results.report(snapshot.version, name, phase=phase, by=by, now_ms=now_ms())
    except (KeyError, IndexError):
        raise  # These kinds of NotFound are bugs.
    except NotFound as error:
        raise HttpProblem(404, "not_found", str(error)) from None
