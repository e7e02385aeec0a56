"""Balance checks: what should be equal between the arms, if they were measured alike.

All use the test in `evidence`. A decisive difference fails the check. A suspect one, in the direction
that flatters an arm, leaves the check pending and delays that arm's ship until more data settles it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from evenhand.config.metrics import Metric
from evenhand.config.model import Experiment
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import ONE, PRE_Y, D, Y
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.aggregates.unit_variables import observation_rate
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.model import Check, MetricResult, Status
from evenhand_analysis.stats.difference_test import SCALE, above_zero, beyond, too_many
from evenhand_analysis.stats.estimates import MIN_UNITS, Effect, Pair
from evenhand_analysis.stats.samples import AnyPair, Arms, Samples, mean_pairs, samples_of
from evenhand_analysis.stats.sequential import BALANCE_ALPHA

MIN_UNCOUNTED_GAP = 0.002
"""As a share of the counted events. A smaller gap between the arms cannot bend a result."""
MAX_UNCOUNTED_SHARE = 0.1
_NEARLY_SILENT = 10
_PHASE = "Fix it, then raise `phase`."


class _Gap(NamedTuple):
    arm: str
    detail: str
    decisive: bool
    flatters: bool


@dataclass(frozen=True)
class Balance:
    experiment: Experiment
    metrics: dict[str, Metric]
    """Those that decide: the primary metric and the guardrails."""
    exposed: Arms

    @property
    def _alpha(self) -> float:
        return BALANCE_ALPHA / (len(self.exposed) - 1)

    def silent_arms(self) -> Check:
        """An arm that logs nothing makes the best of results, whichever way the metric is better."""
        control, gaps, warnings = next(iter(self.exposed)), [], []
        for name, metric in self.metrics.items():
            only_halts = name != self.experiment.primary and self.experiment.guardrails[name].halt_only
            for arm, pair in () if metric.quantile else mean_pairs(self.exposed, metric.key).items():
                pair, up = pair.per_unit(Y), metric.higher_is_better
                quiet, other = (pair.control, pair.treatment) if up else (pair.treatment, pair.control)
                own, others = (each.moments.affected_units for each in (quiet, other))
                # A fix may well remove nine errors in ten. Nothing multiplies buyers by ten.
                silent = own * other.units * _NEARLY_SILENT < others * quiet.units if up else not own
                if silent and others and quiet.units:
                    found = too_many(others, own, other.units / (other.units + quiet.units), self._alpha)
                    names = (control, arm) if up else (arm, control)
                    detail = (
                        f"{names[0]} has {metric.events[0]} events from {own:,} of {quiet.units:,} units, "
                        f"and {names[1]} from {others:,} of {other.units:,}."
                    )
                    if not only_halts:
                        gaps.append(_Gap(arm, detail, found.decisive, found.suspect))
                    elif found.decisive:
                        warnings.append(detail)
        advice = f"Check that every arm's code sends the event, with the unit that was assigned. {_PHASE}"
        return _check("Events in every arm", gaps, advice, warnings)

    def observations(self) -> Check | None:
        """Requests that time out often log no latency, which hides the very tail that a quantile watches."""
        gaps, per_request = [], list(self._per_request_quantiles())
        quantiles = [
            each
            for each in self.metrics.values()
            if each.quantile and (each in per_request or not each.higher_is_better)
        ]
        for metric in quantiles:
            p = metric.quantile or 0
            for arm, pair in mean_pairs(self.exposed, observation_rate(metric).key).items():
                control, treatment = pair.control.value, pair.treatment.value
                more, factor = treatment > control, 1.0
                if control > 1.05 and pair.treatment.has_value:
                    # Some come from requests outside this phase, and need not grow with its exposures.
                    exposures = pair.per_unit(D)
                    factor = (max if more else min)(1.0, exposures.control.value / exposures.treatment.value)
                if abs(treatment - control) > control * min(p, 1 - p) / 10 and (
                    metric in per_request or not more
                ):
                    found = beyond(pair, factor, self._alpha, above=more)
                    detail = f"{metric.events[0]} events per exposure: {self._values(arm, pair)}."
                    gaps.append(_Gap(arm, detail, found.decisive, found.suspect))
        advice = (
            "One arm's requests are not all measured. Send a latency for a timeout or an error too, and "
            f"log one exposure for each request, with an id if it may be logged twice. {_PHASE}"
        )
        return _check("Observations per exposure", gaps, advice) if quantiles else None

    def early_events(self, early: Arms) -> Check:
        """A slow clock stamps a unit's first outcomes before its first exposure, where they do not count."""
        what = "stamped in the hour before a first exposure"
        advice = (
            "They do not count. If a clock is slow, send `sent_at` with each batch, or the assign's `id` "
            f"as each event's `request`. Give an exposure the time at which it was served. {_PHASE}"
        )
        gaps, warnings = list(self._uncounted(early, self.exposed, what)), []
        for event, share in self._piled_up(early).items():
            detail = f"{formatting.percent(share)} of {event} events are {what}."
            if share > 0.5 and any(each.events[0] == event for each in self._per_request_quantiles()):
                gaps.append(_Gap("", detail, decisive=True, flatters=False))
            elif share > MAX_UNCOUNTED_SHARE:
                warnings.append(detail)
        return _check("Early events", gaps, advice, warnings)

    def unit_type(self, linked: Arms, summary: Summary, unit_type: str, primary: MetricResult) -> Check:
        """`linked` holds the other units of the arms' requests, with their events that lack `unit_type`."""
        gaps, warnings = list(self._uncounted(linked, linked, f"that name no {unit_type}")), []
        units = sum(arm.units for arm in self.exposed.values())
        traced = 2 * sum(arm.units for arm in linked.values()) >= units
        counted = sum(t.count for a in self.exposed.values() for e, t in a.events.items() if e != "exposure")
        for event in self._events():
            # The phase may have a small share of the traffic, and these counts are of all of it.
            named = max(summary.events * _count(self.exposed, event) / max(counted, 1), 1)
            lacking = summary.lacking.get(event, 0)
            # Units that have their own assigns, and are never named beside this type, are another audience.
            untraced = lacking if summary.shared_events else summary.lacking_unassigned.get(event, 0)
            detail = f"{lacking:,} {event} events name no {unit_type}."
            if lacking > max(MIN_UNITS, MAX_UNCOUNTED_SHARE * (named + lacking)):
                warnings.append(detail)
            if traced or untraced <= MIN_UNCOUNTED_GAP * named:
                continue
            detail = f"{untraced:,} {event} events name no {unit_type}, and no assign links them to an arm."
            if event in self.metrics[self.experiment.primary].events:
                gaps += self._worst_case(untraced / named, primary, f"{detail} They could undo the win.")
            elif untraced > max(MIN_UNITS, MAX_UNCOUNTED_SHARE * (named + untraced)):
                gaps.append(_Gap("", detail, decisive=True, flatters=False))
        advice = (
            f"They count for no arm. Send the {unit_type} in every event's `units`, and name all of a "
            "request's units when you assign, so that the arms can be compared on those that lack it."
        )
        return _check("Events without the unit type", gaps, advice, warnings)

    def _worst_case(self, share: float, primary: MetricResult, detail: str) -> Iterator[_Gap]:
        """A win must survive all of these uncounted events belonging to the arm where they would undo it."""
        control, units = next(iter(primary.units)), sum(primary.units.values())
        for arm, found in primary.comparisons.items():
            if found.outcome == "better" and found.lift is not None and found.lift_interval:
                bias = share * units / primary.units[control if primary.better == "higher" else arm]
                if min(map(abs, found.lift_interval)) < bias:
                    yield _Gap(arm, detail, decisive=abs(found.lift) < bias, flatters=True)

    def history(self, results: dict[str, MetricResult], *, treated: bool) -> Check:
        """Besides CUPED's own test, this finds outcomes on a clock so slow that all pass for history."""
        gaps, warnings = [], []
        for name, result in results.items():
            differs = any(each.history_differs for each in result.comparisons.values())
            if name in self.metrics and not (differs or treated or self.metrics[name].quantile):
                pairs = mean_pairs(self.exposed, self.metrics[name].key).values()
                differs = any(self._earlier_totals_differ(pair) for pair in pairs)
            if differs and name in self.metrics:
                gaps.append(_Gap("", f"It differs by arm for {name}.", decisive=True, flatters=False))
            elif differs:
                warnings.append(f"It differs by arm for {name}.")
        advice = (
            "CUPED is not used for it. Either outcomes are stamped before their exposures, or the arms were "
            f"treated differently before the phase. Check the senders' clocks, or send `sent_at`. {_PHASE}"
        )
        return _check("History", gaps, advice, warnings)

    def _earlier_totals_differ(self, pair: Pair) -> bool:
        pooled, arms = pair.pooled, (pair.control, pair.treatment)
        total, squares = pooled.products[ONE, PRE_Y], pooled.products[PRE_Y, PRE_Y]
        # The gate, by the effective number of units with such history: 25 expected in each arm.
        if squares <= 0 or total**2 / squares * min(arm.units for arm in arms) < 25 * pooled.units:
            return False
        variance = max(pooled.covariance[PRE_Y, PRE_Y], 0) * sum(1 / arm.units for arm in arms)
        gap = Effect(abs(pair.treatment.means[PRE_Y] - pair.control.means[PRE_Y]), math.sqrt(variance))
        return above_zero(gap, SCALE * math.sqrt(squares / pooled.units), self._alpha).decisive

    def untriggered(self, untriggered: Arms) -> Check:
        """Analysing only the triggered units assumes that the others are untouched."""
        gaps = []
        for name, metric in self.metrics.items():
            primary, guardrail = name == self.experiment.primary, self.experiment.guardrails.get(name)
            margin = guardrail.margin if guardrail and not primary else 0
            for arm, pair in samples_of(untriggered, metric).pairs.items():
                up = pair.treatment.value > pair.control.value
                harm = up != metric.higher_is_better
                if harm or primary:
                    found = beyond(pair, 1 + margin if up else 1 - margin, self._alpha, above=up)
                    detail = f"{name} among units that never fired the trigger: {self._values(arm, pair)}."
                    gaps.append(_Gap(arm, detail, found.decisive, found.suspect and harm))
        advice = (
            "The arm changes something before the trigger, or without it. Fire the trigger wherever the arms "
            "begin to differ, or drop it, then raise `phase`."
        )
        return _check("Untriggered units", gaps, advice)

    def outliers(
        self, samples: dict[str, Samples], ids: Iterable[str], results: dict[str, MetricResult]
    ) -> Check:
        """They are set aside by a rule blind to arms. An arm that has far more than its share makes them."""
        control, gaps, counts = next(iter(self.exposed)), [], dict[str, int]()
        for name, each in samples.items():
            for arm in each.with_outliers:
                in_control, own = each.outliers(arm)
                counts[name] = counts.get(name, in_control) + own
                if name in self.metrics and (found := each.uneven_outliers(arm, self._alpha)).suspect:
                    detail = (
                        f"Of the outliers in {name}, {own:,} are in {arm} and {in_control:,} in {control}."
                    )
                    gaps.append(_Gap(arm, detail, found.decisive, flatters=True))
        if failure := health_checks.withheld(results, "outliers"):
            gaps.append(_Gap("", failure, decisive=True, flatters=False))
        counts = {name: count for name, count in counts.items() if count}
        named = [repr(formatting.one_line(unit)) for unit in list(dict.fromkeys(ids))[:5]]
        listed = [f"{formatting.count(count, 'unit')} in {name}" for name, count in counts.items()]
        among = f", among them {formatting.listed(named)}" if named else ""
        advice = (
            "They are far above all other units. List bots and shared ids in `exclude_units`. If one arm has "
            "most of them, look for a loop or a retry storm in that arm."
        )
        warnings = [f"Set aside: {formatting.listed(listed)}{among}."] if counts else []
        found_check = _check("Outliers", gaps, advice, warnings, calm="None.")
        return found_check.model_copy(update={"observed": counts, "expected": dict.fromkeys(counts, 0)})

    def _events(self) -> list[str]:
        return list(
            dict.fromkeys(e for each in self.metrics.values() for e in each.events if e != "exposure")
        )

    def _per_request_quantiles(self) -> Iterator[Metric]:
        """An arm may well change how many orders there are, but not how many latencies a request has."""
        exposures = _count(self.exposed, "exposure")
        for metric in {each.key: each for each in self.metrics.values() if each.quantile}.values():
            if metric.of == "latency" or 2 * _count(self.exposed, metric.events[0]) > exposures:
                yield metric

    def _uncounted(self, uncounted: Arms, members: Arms, what: str) -> Iterator[_Gap]:
        """Uncounted events bias a result unless the arms have equally many, or an equal share."""
        control = next(iter(members))
        for metric in self.metrics.values():
            summed = observation_rate(metric) if metric.quantile else metric
            if not any(summed.key in arm.moments for arm in uncounted.values()):
                continue
            counted, lost = mean_pairs(self.exposed, summed.key), mean_pairs(uncounted, summed.key)
            for variable, event in zip((Y, D), summed.events, strict=False):
                for arm in counted if event != "exposure" else ():
                    pair = lost[arm].per_unit(variable, (members[control].units, members[arm].units))
                    kept = counted[arm].per_unit(variable)
                    gap, totals = (
                        pair.absolute.estimate,
                        (
                            kept.control.value + pair.control.value,
                            kept.treatment.value + pair.treatment.value,
                        ),
                    )
                    if abs(gap) <= MIN_UNCOUNTED_GAP * abs(kept.control.value):
                        continue
                    lift = totals[1] / totals[0] if min(totals) > 0 else 1
                    found = beyond(
                        pair, max(lift, 1) if gap > 0 else min(lift, 1), self._alpha, above=gap > 0
                    )
                    flatters = metric.quantile or ((gap < 0) == (variable == Y)) == metric.higher_is_better
                    detail = f"{event} events {what}, per unit: {self._values(arm, pair)}."
                    yield _Gap(arm, detail, found.decisive, found.suspect and bool(flatters))

    def _piled_up(self, early: Arms) -> dict[str, float]:
        """The share of each event type that is early, beyond what requests in that hour account for."""
        requests = _count(early, "exposure") / max(_count(self.exposed, "exposure"), 1)
        shares = {}
        for event in self._events():
            counted, before = _count(self.exposed, event), _count(early, event)
            # The requests in that hour may have had twice the usual number of events each.
            if (unexplained := before - 2 * requests * counted) >= MIN_UNITS and counted:
                shares[event] = unexplained / (counted + unexplained)
            elif unexplained >= MIN_UNITS and before > 2 * _count(early, "exposure"):
                shares[event] = 1.0
        return shares

    def _values(self, arm: str, pair: AnyPair) -> str:
        treatment, control = (formatting.number(each.value) for each in (pair.treatment, pair.control))
        return f"{treatment} in {arm} against {control} in {next(iter(self.exposed))}"


def _count(arms: Arms, event: str) -> int:
    return sum(tally.count for arm in arms.values() if (tally := arm.events.get(event)))


def _check(
    title: str, gaps: list[_Gap], advice: str, warnings: Iterable[str] = (), calm: str = "The arms agree."
) -> Check:
    failed, suspect = [gap for gap in gaps if gap.decisive], [gap for gap in gaps if gap.flatters]
    details = list(dict.fromkeys([*(gap.detail for gap in failed or suspect), *warnings]))
    status: Status = "fail" if failed else "warn" if warnings else "pending" if suspect else "pass"
    found = health_checks.check(title, status, " ".join(details) or calm, advice)
    return found.model_copy(update={"delays": list(dict.fromkeys(gap.arm for gap in suspect))})
