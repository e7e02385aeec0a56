"""The pages that list experiments: the overview, and the search through all of them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Query, Response
from pydantic import Field

from evenhand.versions.model import Version
from evenhand_analysis.report import health_checks
from evenhand_service.api.dependencies import Worker
from evenhand_service.api.routes.config import Newest
from evenhand_service.api.routes.operators import get_status
from evenhand_service.api.routes.results import listings_of
from evenhand_service.dashboard.routes.common import authenticated_router, page
from evenhand_service.results.halt_wording import halt_reasons
from evenhand_service.results.overview import Listing
from evenhand_service.results.search import Filters, latest_first
from evenhand_service.runtime.clock import now_ms

router = authenticated_router()

_ENDED_ON_OVERVIEW = 20
_RESULTS_A_PAGE = 50


class Search(Filters):
    page: int = Field(1, ge=1)


@router.get("/")
def overview(worker: Worker, snapshot: Newest) -> Response:
    """What runs, waits or still holds traffic, and what ended last."""
    version, by_layer = snapshot.version, defaultdict(list)
    listings = listings_of(worker, version)
    holding = {name for allocation in version.allocations.values() for name in allocation.held}
    past = latest_first(each for each in listings if each.ended and each.experiment not in holding)
    older = {each.experiment for each in past[_ENDED_ON_OVERVIEW:]}
    shown = [each for each in listings if each.experiment not in older]
    for listing in shown:
        by_layer[listing.layer].append(listing)
    node, now = get_status(worker), now_ms()
    progress = node.consumers
    checks = (
        (health_checks.partitions(progress), health_checks.lag(progress, 0, now, None)) if progress else ()
    )
    return page(
        "overview",
        version=version,
        listings=listings,
        by_layer=by_layer,
        older=len(older),
        halts=_halts(version, shown),
        node=node,
        failed_checks=[check for check in checks if check.status == "fail"],
        now_ms=now,
    )


@router.get("/experiments")
def search(worker: Worker, snapshot: Newest, asked: Annotated[Search, Query()]) -> Response:
    listings = listings_of(worker, snapshot.version)
    found = latest_first(asked.select(listings))
    last = max(1, -(-len(found) // _RESULTS_A_PAGE))
    number = min(asked.page, last)
    shown = found[(number - 1) * _RESULTS_A_PAGE : number * _RESULTS_A_PAGE]
    choices: dict[str, set[str | None]] = {
        "owner": {each.owner for each in listings},
        "tag": {tag for each in listings for tag in each.tags},
        "layer": {each.layer for each in listings},
        "metric": {metric for each in listings for metric in each.metrics},
    }
    return page(
        "search",
        asked=asked,
        choices={
            name: sorted(filter(None, {*values, getattr(asked, name)}), key=str.casefold)
            for name, values in choices.items()
        },
        query=urlencode(asked.model_dump(exclude={"page"}, exclude_defaults=True)),
        shown=shown,
        halts=_halts(snapshot.version, shown),
        found=len(found),
        total=len(listings),
        number=number,
        last=last,
    )


def _halts(version: Version, listings: Iterable[Listing]) -> dict[str, list[str]]:
    halted = (each.experiment for each in listings if each.halted)
    return {name: halt_reasons(version.latest_phases[name]) for name in halted}
