"""Sizing from fields as people type them, for the calculator and beside the experiment form."""

from dataclasses import dataclass, replace
from functools import partial

from evenhand.errors import InvalidInput
from evenhand.formatting import percent
from evenhand_analysis.sizing.sample_size import Baseline, Design, Size, size_for_effect
from evenhand_service.dashboard.forms import values
from evenhand_service.dashboard.forms.fields import Fields, InvalidFields, Reader

DEFAULTS = {"baseline": "10%", "effect": "5", "arms": "2", "triggered": "100", "power": "80"}
FIELDS = {
    "baseline": ("Baseline", "Today's rate, in percent, or its mean"),
    "sd": ("Standard deviation", "Only for a mean"),
    "effect": ("Effect to detect, %", "Of the baseline"),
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

    def size(self, effect: float | None = None) -> Size:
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
    raised = value * (1 + effect)
    if sd is None and raised >= 1 and value < 1:
        message = f"a rate of {percent(value)} cannot rise by {percent(effect)}, as it would pass 100%."
        reader.refuse("effect", labels["effect"], message)
    reader.finish()
    shown = percent if is_rate else "{:,.6g}".format
    restated = f"To tell a {'rate' if is_rate else 'mean'} of {shown(value)} from one of {shown(raised)}"
    restated += f", with a standard deviation of {shown(sd)}." if sd else "."
    if is_rate and value < 0.01 and not fields["baseline"].endswith("%"):
        restated += f" The baseline is in percent: for {percent(value * 100)}, type {percent(value * 100)}."
    design = Design(weights=(1,) * arms, trigger_rate=triggered, units_per_day=daily, power=power)
    return Question(Baseline(value, sd and sd**2), effect, design, restated)


@dataclass(frozen=True)
class Outlook:
    note: str
    size: Size | None = None


def outlook(fields: Fields) -> Outlook:
    """For the experiment form, whose `daily` units are those of the whole layer."""
    if not (fields["baseline"] and fields["mde"]):
        return Outlook("Give the baseline and the smallest effect to see how many units it needs.")
    try:
        question = read(fields | DEFAULTS | {"baseline": fields["baseline"], "effect": fields["mde"]})
        weights = tuple(values.read_count(fields[f"{row}.weight"] or "1") for row in fields.rows("arms"))
        daily = (question.design.units_per_day or 0) * values.read_percent(fields["traffic"])
        if len(weights) < 2:
            return Outlook("It needs two arms.")
        design = replace(question.design, weights=weights, units_per_day=daily or None)
        return Outlook(question.restated, replace(question, design=design).size())
    except InvalidFields as error:
        return Outlook(error.details[0].message.replace(FIELDS["effect"][0], "Smallest effect"))
    except InvalidInput as error:
        return Outlook(str(error))


def _read_rate(text: str) -> float:
    try:
        return values.read_percent(text, low=1e-7, high=99.9999)
    except InvalidInput as error:
        raise InvalidInput(f"{error} For a mean, also give its standard deviation.") from None
