"""Ten days of a shop's events, and what their breakdowns should be, in plain Python."""

from collections import Counter, defaultdict
from datetime import UTC, datetime

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.protocol import records as wire
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec

DAY_MS = 86_400_000
START_MS = 1_800_000_000_000
NOW_MS = START_MS + 10 * DAY_MS
METRICS = {
    name: Metric.model_validate(each)
    for name, each in {
        "ctr": {"ratio": ["click", "exposure"], "cap": 3},
        "search_ctr": {"ratio": ["click", "exposure"], "where": {"surface": "search"}},
        "revenue": {"sum": "purchase", "cap": 30, "grace": "1d"},
        "order_value": {"mean": "purchase", "cap": 2},
        "returned": {"any": "exposure", "window": {"from": "1d", "to": "4d"}},
        "breadth": {"distinct": "item", "of": "click"},
        "checkout": {"funnel": ["click", "purchase"]},
        "mrr": {"rank": "mrr", "of": "click"},
    }.items()
}
MEASURES = {metric.key: Measure.all_for(metric)[metric.key] for metric in METRICS.values()}


def spec_of(name="shop", **fields):
    labels = {arm: f"{name}:1:{arm}" for arm in ("old", "new")}
    return PhaseSpec(f"{name}:1", "user", labels, METRICS, "ctr", START_MS, grace_ms=DAY_MS)._replace(
        **fields
    )


def events(rng, units=40, always_exposed=False):
    """No two of a unit's events share an instant. Some of a unit's visits may be to other layers only."""
    made = []
    for number in range(units):
        arms = {name: rng.choice(["old", "new"]) for name in ("shop", "a", "b", "c", "d")}
        first_ms = rng.randrange(START_MS - DAY_MS, NOW_MS - DAY_MS)
        for visit, time_ms in enumerate(
            rng.sample(range(first_ms, NOW_MS - 1000, 1000), rng.randrange(1, 12))
        ):
            base = {"unit_type": "user", "unit": f"u{number}", "request": f"r{visit}"}
            surface = rng.choice([{}, {"surface": ""}, {"surface": "home"}, *[{"surface": "search"}] * 3])
            shown = [n for n in arms if rng.random() < 0.7 or (always_exposed and n == "shop")]
            labels = [f"{name}:1:{arms[name]}" for name in shown if time_ms >= START_MS]
            country = [f"country={rng.choice('XY')}"] * rng.randrange(2)
            own = [base | {"type": "exposure", "arms": labels, "dimensions": country, "given": surface}]
            for _ in range(rng.choice([0, 0, 1, 2, 5])):
                place = {"position": rng.randrange(1, 5)}
                own.append(base | {"type": "click", "item": rng.choice("pqr"), "given": surface | place})
            for _ in range(rng.choice([0, 0, 1, 3])):
                own.append(
                    base | {"type": "purchase", "value": rng.choice([-9.5, 4.0, 25.0]), "given": surface}
                )
            made += [each | {"time": time_ms + at, "id": f"{visit}.{at}"} for at, each in enumerate(own)]
    return made


def delivered(rng, made):
    """As records: shuffled, so that many are days late, and some twice."""
    records = [each | {"properties": wire.properties(each["given"])} for each in made + rng.sample(made, 40)]
    return rng.sample(records, len(records))


def arm_in(event, spec):
    return next((arm for arm, label in spec.labels.items() if label in event.get("arms", ())), None)


class Shoppers:
    """Each member's arm, start and counted events."""

    def __init__(self, made, spec):
        self.spec, self.end_ms, self.members = spec, spec.ended_ms or NOW_MS + 1, {}
        self.by_unit = defaultdict(list)
        for event in sorted(made, key=lambda each: each["time"]):
            self.by_unit[event["unit"]].append(event)
        for unit, own in self.by_unit.items():
            if not (shown := [each for each in own if arm_in(each, spec) and each["time"] < self.end_ms]):
                continue
            since_ms, outcomes = shown[0]["time"], [each for each in own if each["type"] != "exposure"]
            counted = shown + outcomes
            if spec.trigger:
                fired = [
                    e["time"]
                    for e in outcomes
                    if e["type"] == spec.trigger and since_ms <= e["time"] < self.end_ms
                ]
                if not fired:
                    continue
                since_ms = fired[0]
                counted.append([each for each in shown if each["time"] < since_ms][-1] | {"time": since_ms})
            counted = sorted(
                (each for each in counted if each["time"] >= since_ms), key=lambda each: each["time"]
            )
            self.members[unit] = arm_in(shown[0], spec), since_ms, shown[0], counted

    def last_ms(self, name):
        return min(NOW_MS, self.end_ms + METRICS[name].grace_ms - 1)

    def scores(self, name, unit):
        """The metric's events, each with what it adds to Y and D. None if the window is open."""
        _, since_ms, _, counted = self.members[unit]
        counted = [each for each in counted if each["time"] <= self.last_ms(name)]
        clicks, purchases, exposures = (
            [each for each in counted if each["type"] == kind] for kind in ("click", "purchase", "exposure")
        )
        if name == "returned":
            if since_ms + 4 * DAY_MS > min(NOW_MS, self.end_ms):
                return None
            return [(each, 1, 0) for each in exposures if DAY_MS <= each["time"] - since_ms < 4 * DAY_MS]
        if name == "checkout":
            return [(each, 1, 0) for each in purchases if clicks and each["time"] > clicks[0]["time"]][:1]
        if name in ("revenue", "order_value"):
            return [(each, each["value"], 1) for each in purchases]
        if name == "mrr":
            lists = defaultdict(list)
            for each in clicks:
                lists[each["request"]].append(each)
            ranks = [
                (own[0], 1 / min(each["given"]["position"] for each in own), 0) for own in lists.values()
            ]
            return ranks + [(each, 0, 1) for each in exposures]
        found = [(each, 1, 0) for each in clicks] + [(each, 0, 1) for each in exposures]
        return [each for each in found if name != "search_ctr" or each[0]["given"].get("surface") == "search"]

    def variables(self, name, scores):
        y, d = sum(each[1] for each in scores), sum(each[2] for each in scores)
        if name == "breadth":
            return len({event["item"] for event, clicked, _ in scores if clicked}), 1
        if name == "revenue":
            return max(-30, min(y, 30)), 1
        if name in ("returned", "checkout"):
            return min(y, 1), 1
        weight = {"ctr": 3 / max(y, d, 3), "order_value": 2 / max(d, 2)}.get(name, 1)
        return y * weight, d * weight

    def segment_of(self, by, unit, event):
        _, since_ms, first, _ = self.members[unit]
        if by == "date":
            return date_of(event["time"])
        if by == "days_since_exposure":
            return str((event["time"] - since_ms) // DAY_MS)
        if by == "property:surface":
            return event["given"].get("surface", "(none)")
        if by.startswith("experiment:"):
            other = spec_of(by.partition(":")[2])
            arms = (arm_in(each, other) for each in self.by_unit[unit] if each["time"] < self.end_ms)
            return next(filter(None, arms), "(none)")
        carrier = event if by == "property:country" else first
        return next(iter(carrier.get("dimensions", ())), "=(none)").partition("=")[2]

    def counts_in(self, by, name, unit, segment):
        """Whether a unit with no events in the segment is a zero of a mean."""
        _, since_ms, first, _ = self.members[unit]
        if by == "date":
            return date_of(since_ms) <= segment <= date_of(self.last_ms(name))
        if by == "days_since_exposure":
            return since_ms + int(segment) * DAY_MS <= self.last_ms(name)
        return by.startswith("property:") or self.segment_of(by, unit, first) == segment

    def values(self, by, name, segment):
        """Y and D by arm and unit."""
        found = defaultdict(dict)
        for unit, (arm, *_) in self.members.items():
            if (scores := self.scores(name, unit)) is not None and self.counts_in(by, name, unit, segment):
                own = self.variables(
                    name, [each for each in scores if self.segment_of(by, unit, each[0]) == segment]
                )
                if any(own) or not (by.startswith(("date", "days", "property:"))):
                    found[arm][unit] = own
        return found

    def segments(self, by):
        """How many units have events of the metrics in each."""
        return Counter(
            segment
            for unit in self.members
            for segment in {
                self.segment_of(by, unit, each[0])
                for name in METRICS
                for each in self.scores(name, unit) or ()
            }
        )


def date_of(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).date().isoformat()


def assert_sums(moments, pairs, where):
    y, d = np.array(list(pairs), float).T
    columns = np.column_stack([np.ones(len(y)), y, d])
    np.testing.assert_allclose(moments.products[:3, :3], columns.T @ columns, atol=1e-9, err_msg=str(where))
    cubes = [(y ** (3 - power) * d**power).sum() for power in range(4)]
    np.testing.assert_allclose(moments.cubes, cubes, atol=1e-7, err_msg=str(where))
    assert moments.affected_units == (abs(y) > 1e-9).sum(), where
