"""The sample size calculator's page."""

from fastapi import Request, Response

from evenhand.errors import InvalidInput
from evenhand_analysis.sizing.sample_size import Size
from evenhand_service.dashboard import chart_geometry
from evenhand_service.dashboard.chart_geometry import Annotation, Plot, Series
from evenhand_service.dashboard.forms import sizing
from evenhand_service.dashboard.forms.fields import Fields, InvalidFields
from evenhand_service.dashboard.routes.common import authenticated_router, page

router = authenticated_router()

_POINTS = 40


@router.get("/size")
def calculator(request: Request) -> Response:
    typed = Fields({**sizing.DEFAULTS, **request.query_params})
    try:
        question = sizing.read(typed)
    except InvalidFields as invalid:
        return page(
            "size", 422, fields=sizing.FIELDS, goals=sizing.GOALS, typed=typed, errors=invalid.details
        )
    size = question.size()
    answer = {"size": size, "plot": _plot(question, size), "restated": question.restated}
    return page("size", fields=sizing.FIELDS, goals=sizing.GOALS, typed=typed, errors=[], **answer)


def _plot(question: sizing.Question, chosen: Size) -> Plot:
    sizes = []
    for step in range(_POINTS + 1):
        try:
            sizes.append(question.size(chosen.mde * 2 ** (2 * step / _POINTS - 1)))
        except InvalidInput:  # A proportion cannot rise beyond 1, nor fall below 0.
            break
    series = [
        Series("Sequential", 1, [(each.mde, each.sequential_total) for each in sizes]),
        Series("Fixed horizon", 0, [(each.mde, each.fixed_horizon_total) for each in sizes]),
    ]
    effect = "effect" if question.goal == "improve" else "margin"
    return Plot(
        f"Units needed, by {effect}",
        f"In all arms together. Halving the {effect} takes about four times the units.",
        chart_geometry.logarithmic(sizes[0].mde, sizes[-1].mde, chart_geometry.share_label),
        chart_geometry.linear(
            (units for each in series for _, units in each.line), chart_geometry.count_label, least=1
        ),
        series,
        [Annotation(chosen.mde, chart_geometry.share_label(chosen.mde))],
    )
