"""Sample ratio mismatch (SRM): whether the arms have their planned shares of units, and trigger alike."""

import math

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.report.health_checks import check
from evenhand_analysis.report.model import Check, Status
from evenhand_analysis.stats.sequential import BALANCE_ALPHA, SRM_ALARM, UNEVEN_Z, mixture, srm_evidence

_TRIGGER_SCALE = 0.05


def mismatch(title: str, arms: dict[str, ArmSummary], shares: dict[str, float]) -> Check:
    units = {name: arm.units for name, arm in arms.items()}
    expected = {name: share * sum(units.values()) for name, share in shares.items()}
    alarm = srm_evidence(list(units.values()), list(shares.values())) >= SRM_ALARM
    seen = " / ".join(f"{n:,}" for n in units.values())
    due = " / ".join(f"{n:.2g}" if n < 1 else f"{n:,.0f}" for n in expected.values())
    control, *treatments = arms
    delays = [name for name in treatments if _ratio_is_suspect(units, shares, control, name)]
    return check(
        title,
        "fail" if alarm else "pass" if any(units.values()) and not delays else "pending",
        f"{seen} units; expected {due}.",
        "One arm is losing or gaining units. Look for a crash, timeout, redirect or filter that comes "
        "before the event is logged in one arm only. Fix it, then raise `phase`.",
        units,
        expected,
        delays,
    )


def _ratio_is_suspect(units: dict[str, int], shares: dict[str, float], control: str, arm: str) -> bool:
    """A mismatch can bias a metric into significance well before the sequential test is sure of it."""
    total, share = units[control] + units[arm], shares[arm] / (shares[control] + shares[arm] or 1)
    return abs(units[arm] - share * total) - 0.5 > UNEVEN_Z * math.sqrt(total * share * (1 - share))


def trigger_balance(exposed: dict[str, ArmSummary], triggered: dict[str, ArmSummary]) -> Check:
    rates = {name: triggered[name].units / arm.units for name, arm in exposed.items() if arm.units}
    control, *treatments = exposed
    pooled = sum(arm.units for arm in triggered.values()) / max(1, sum(arm.units for arm in exposed.values()))
    status: Status = "pending"
    # The normal approximation needs 25 triggers expected in each arm.
    if len(rates) == len(exposed) and pooled * min(arm.units for arm in exposed.values()) >= 25:
        status = "pass"
        for name in treatments if pooled < 1 else ():
            se = math.sqrt((1 - pooled) / pooled * (1 / exposed[control].units + 1 / exposed[name].units))
            gap = abs(rates[name] - rates[control]) / pooled
            if gap > se * mixture(se, _TRIGGER_SCALE, BALANCE_ALPHA / len(treatments)):
                status = "fail"
    return check(
        "Trigger balance",
        status,
        f"{' / '.join(map(formatting.percent, rates.values())) or '0%'} triggered; the arms should agree.",
        "Log the trigger in the same way in every arm, before they behave differently, then raise `phase`.",
        rates,
        dict.fromkeys(rates, pooled),
    )
