"""Sizing from fields as people type them, for the calculator and beside the experiment form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from evenhand.config.fields import duration_ms
from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand.formatting import exact_percent
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.sizing.duration import days_on_ramp
from evenhand_analysis.sizing.sample_size import Baseline, Design, Size, size_for_effect, size_for_no_harm
from evenhand_service.dashboard.forms import values
from evenhand_service.dashboard.forms.experiment import read_steps
from evenhand_service.dashboard.forms.fields import Fields, InvalidFields, Reader

GOALS = {
    "improve": "Find an improvement",
    "no_fall": "No harm: it must not fall",
    "no_rise": "No harm: it must not rise",
}
DEFAULTS = {
    "goal": "improve",
    "baseline": "10%",
    "effect": "5",
    "arms": "2",
    "triggered": "100",
    "power": "80",
}
FIELDS = {
    "baseline": ("Baseline", "Today's rate, in percent, or its mean"),
    "sd": ("Standard deviation", "Only for a mean"),
    "effect": ("Effect to detect, %", "Of the baseline. For no harm, the margin"),
    "arms": ("Arms", "With the control; 2 to 100"),
    "triggered": ("Triggered, %", "That meet the change"),
    "power": ("Power, %", "Chance of finding it"),
    "daily": ("New units a day", "To answer in days"),
}


@dataclass(frozen=True)
class Question:
    baseline: Baseline
    effect: float
    design: Design
    restated: str
    """What the fields were understood to mean."""
    goal: str = "improve"

    def size(self, effect: float | None = None) -> Size:
        if self.goal != "improve":
            tolerated = Limit(effect or self.effect, self.goal == "no_fall").tolerated_lift
            if tolerated <= -1:
                raise InvalidInput("Nothing can fall by 100% or more.")
            return size_for_no_harm(replace(self.design, guardrails={"metric": (self.baseline, tolerated)}))
        return size_for_effect(self.baseline, effect or self.effect, self.design)


def read(fields: Fields) -> Question:
    """Raises `InvalidFields`."""
    reader, labels = Reader(fields), {name: label for name, (label, _) in FIELDS.items()}
    positive, share = partial(values.read_number, low=1e-9), partial(values.read_percent, low=0.001)
    is_rate = not fields["sd"] or fields["baseline"].endswith("%")
    value = reader.required("baseline", labels["baseline"], _read_rate if is_rate else positive) or 1
    sd = reader.optional("sd", labels["sd"], share if is_rate else positive)
    effect = reader.required("effect", labels["effect"], partial(share, high=100_000)) or 0
    arms = reader.required("arms", labels["arms"], partial(values.read_count, low=2, high=100)) or 2
    triggered = reader.required("triggered", labels["triggered"], share) or 1
    power = reader.required("power", labels["power"], partial(share, low=50, high=99.99)) or 0
    daily = reader.optional("daily", labels["daily"], partial(values.read_number, low=0.001))
    if (goal := fields["goal"]) not in GOALS:
        reader.refuse("goal", "Goal", "choose one from the list.")
    raised = value * (1 - effect if goal == "no_fall" else 1 + effect)
    if raised <= 0:
        reader.refuse("effect", labels["effect"], "a margin for a fall must be under 100%.")
    if sd is None and raised >= 1 and value < 1:
        message = (
            f"a rate of {exact_percent(value)} cannot rise by {exact_percent(effect)}, as it would pass 100%."
        )
        reader.refuse("effect", labels["effect"], message)
    reader.finish()
    shown = exact_percent if is_rate else "{:,.6g}".format
    today = f"a {'rate' if is_rate else 'mean'} of {shown(value)}"
    restated = f"To tell {today} from one of {shown(raised)}"
    if goal != "improve":
        restated = f"To show that {today} stays {'above' if goal == 'no_fall' else 'below'} {shown(raised)}"
    restated += f", with a standard deviation of {shown(sd)}." if sd else "."
    if is_rate and value < 0.01 and not fields["baseline"].endswith("%"):
        meant = exact_percent(value * 100)
        restated += f" The baseline is in percent: for {meant}, type {meant}."
    design = Design(weights=(1,) * arms, trigger_rate=triggered, units_per_day=daily, power=power)
    return Question(Baseline(value, sd and sd**2), effect, design, restated, goal)


@dataclass(frozen=True)
class Outlook:
    note: str
    size: Size | None = None


def outlook(fields: Fields, metrics: Mapping[str, Metric]) -> Outlook:
    """For the experiment form, whose `daily` units are those of the whole layer."""
    no_harm = fields["goal"] == "no_harm"
    deciding = (row for row in fields.rows("guardrails") if fields[f"{row}.effect"] != "halt")
    row = next(deciding, "")
    guarded, effect = metrics.get(fields[f"{row}.metric"]), fields[f"{row}.margin" if no_harm else "mde"]
    if not (fields["baseline"] and effect and (guarded or not no_harm)):
        missing = "a guardrail" if no_harm else "the smallest effect"
        return Outlook(f"Give the baseline and {missing} to see how many units it needs.")
    try:
        # A margin can be a fall, so it is not read as a rise.
        typed = {"baseline": fields["baseline"], "effect": "0.001" if no_harm else effect}
        question = read(fields | DEFAULTS | typed)
        weights = tuple(values.read_count(fields[f"{row}.weight"] or "1") for row in fields.rows("arms"))
        if len(weights) < 2:
            return Outlook("It needs two arms.")
        traffic, steps = values.read_percent(fields["traffic"]), read_steps(fields["ramp.to"])
        shares = sorted({traffic, *(share for share in steps if share > traffic)})
        daily = (question.design.units_per_day or 0) * shares[-1]
        design = replace(question.design, weights=weights, units_per_day=daily or None, ramped=bool(steps))
        if guarded and no_harm:
            limit = Limit(values.read_percent(effect, high=100_000), guarded.higher_is_better)
            name = fields[f"{row}.metric"]
            size = size_for_no_harm(
                replace(design, guardrails={name: (question.baseline, limit.tolerated_lift)})
            )
            note = f"To show {name} within {exact_percent(limit.margin)}. Other guardrails can need more."
        else:
            size, note = replace(question, design=design).size(), question.restated
        if steps and size.days is not None:
            step_days = duration_ms(values.read_duration(fields["ramp.every"] or "1d")) / DAY_MS
            size = size.model_copy(update={"days": days_on_ramp(size.days, shares, step_days)})
        return Outlook(note, size)
    except InvalidFields as error:
        return Outlook(error.details[0].message.replace(FIELDS["effect"][0], "Smallest effect"))
    except InvalidInput as error:
        return Outlook(str(error))


def _read_rate(text: str) -> float:
    try:
        return values.read_percent(text, low=1e-7, high=99.9999)
    except InvalidInput as error:
        raise InvalidInput(f"{error} For a mean, also give its standard deviation.") from None
