"""The sample size calculator's page."""

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.sizing.sample_size import Baseline, Design, Size, size_for_effect
from evenhand_service.dashboard import chart_geometry
from evenhand_service.dashboard.chart_geometry import Annotation, Plot, Series
from evenhand_service.dashboard.routes.common import authenticated_router, page

router = authenticated_router()

_POINTS = 40


class SizeForm(BaseModel):
    """The form, which is drawn from these fields."""

    model_config = ConfigDict(allow_inf_nan=False)

    baseline: float = Field(0.1, ge=1e-9, le=1e15, title="Baseline", description="The control's value")
    sd: float | None = Field(
        None, ge=1e-9, le=1e15, title="Standard deviation", description="Empty for a proportion"
    )
    effect: float = Field(5, ge=0.001, le=1000, title="Effect to detect, %", description="Of the baseline")
    arms: int = Field(2, ge=2, le=100, title="Arms", description="With the control")
    triggered: float = Field(100, ge=0.001, le=100, title="Triggered, %", description="That meet the change")
    power: float = Field(80, ge=50, le=99.99, title="Power, %", description="Chance of finding it")
    daily: float | None = Field(
        None, ge=1e-3, le=1e15, title="New units a day", description="To answer in days"
    )

    def size(self, effect: float) -> Size:
        if self.sd is None and self.baseline >= 1:
            raise InvalidInput("A proportion is below 1. For a mean, give its standard deviation.")
        design = Design(
            weights=(1,) * self.arms,
            trigger_rate=self.triggered / 100,
            units_per_day=self.daily,
            power=self.power / 100,
        )
        return size_for_effect(Baseline(self.baseline, self.sd and self.sd**2), effect, design)


@router.get("/size")
def calculator(request: Request) -> Response:
    fields = SizeForm.model_fields
    typed = {name: request.query_params.get(name, str(each.default or "")) for name, each in fields.items()}
    size, plot, errors = None, None, []
    try:
        form = SizeForm.model_validate({name: text.strip() or None for name, text in typed.items()})
        size = form.size(form.effect / 100)
        plot = _plot(form, size)
    except ValidationError as invalid:
        errors = [
            f"{fields[str(each['loc'][0])].title} is {show(each['input'] or '')}. {each['msg']}."
            for each in invalid.errors()
        ]
    except InvalidInput as error:
        errors = [str(error)]
    return page(
        "size", 422 if errors else 200, fields=fields, typed=typed, size=size, plot=plot, errors=errors
    )


def _plot(form: SizeForm, chosen: Size) -> Plot:
    sizes = []
    for step in range(_POINTS + 1):
        try:
            sizes.append(form.size(chosen.mde * 2 ** (2 * step / _POINTS - 1)))
        except InvalidInput:  # A proportion cannot rise beyond 1.
            break
    series = [
        Series("Sequential", 1, [(each.mde, each.sequential_total) for each in sizes]),
        Series("Fixed horizon", 0, [(each.mde, each.fixed_horizon_total) for each in sizes]),
    ]
    return Plot(
        "Units needed, by effect",
        "In all arms together. Halving the effect takes about four times the units.",
        chart_geometry.logarithmic(sizes[0].mde, sizes[-1].mde, chart_geometry.share_label),
        chart_geometry.linear(
            (units for each in series for _, units in each.line), chart_geometry.count_label, least=1
        ),
        series,
        [Annotation(chosen.mde, chart_geometry.share_label(chosen.mde))],
    )
