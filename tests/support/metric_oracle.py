"""What each kind of metric should give a unit, in plain Python from the metric as it is written."""

import json
from collections import defaultdict

import numpy as np

from evenhand.config.fields import duration_ms
from evenhand.config.metrics import Side
from evenhand.config.targeting import compile_rules
from evenhand_analysis.offline.ranking_metrics import Judgements, Metric, Ranking

NEVER = 2**62


def credited(oracle, phase, metric, now_ms, population):
    """By (arm, unit), the events that count for the metric. Units whose window is open are left out."""
    grace_ms = duration_ms(metric.get("grace", "0s"))
    oracle.select(phase, population, grace_ms=grace_ms)
    window = metric.get("window", {})
    start, stop = duration_ms(window.get("from", "0s")), duration_ms(window["to"]) if window else NEVER
    clock_ms = min(now_ms, phase.ended_ms + grace_ms) if phase.ended_ms else now_ms
    members = oracle.rows("select arm, unit, since from members")
    found = {(arm, unit): [] for arm, unit, since in members if not window or since + stop <= clock_ms}
    columns = ["type", "value", "time", "request", "item", "properties", "dimensions"]
    for arm, unit, age, *fields in oracle.rows(f"select arm, unit, age, {', '.join(columns)} from credited"):
        event = dict(zip(columns, fields, strict=True))
        carried = dict(pair.split("=", 1) for pair in event["dimensions"] or ())
        event["properties"] = carried | json.loads(event["properties"] or "{}")
        if (arm, unit) in found and start <= age < stop:
            found[arm, unit].append(event)
    return found


def chosen(events, side, metric):
    side = side if isinstance(side, dict) else {"count": side}
    types = side.get("sum") or side["count"]
    rules = [Side(count="any", where=each.get("where", {})).where for each in (side, metric)]
    tests = [test for each in rules for test in compile_rules(each)]
    return [
        event
        for event in events
        if event["type"] in ([types] if isinstance(types, str) else types)
        and all(test(event["properties"]) for test in tests)
    ]


def distinct_values(events, metric):
    name = metric.get("distinct") or metric["coverage"]
    found = (each.get(name, each["properties"].get(name)) for each in chosen(events, metric["of"], metric))
    return {str(each).lower() for each in found if each is not None}


def numerator_and_denominator(events, metric):
    def total(side):
        own = chosen(events, side, metric)
        return sum(each["value"] for each in own) if isinstance(side, dict) and "sum" in side else len(own)

    match metric:
        case {"ratio": [above, below]}:
            return total(above), total(below)
        case {"mean": types}:
            return total({"sum": types}), total(types)
        case {"sum": types}:
            return total({"sum": types}), 1
        case {"count": types}:
            return total(types), 1
        case {"any": types}:
            return min(1, total(types)), 1
        case {"distinct": _}:
            return len(distinct_values(events, metric)), 1
        case {"funnel": steps}:
            within_ms = duration_ms(metric["within"]) if "within" in metric else NEVER
            return int(finishes([chosen(events, step, metric) for step in steps], within_ms)), 1
    return sum(list_scores(chosen(events, metric["of"], metric), metric["rank"])), total("exposure")


def finishes(steps, within_ms, chain=()):
    """Tries every chain of distinct events."""
    if not steps:
        return chain[-1]["time"] - chain[0]["time"] <= within_ms
    return any(
        finishes(steps[1:], within_ms, (*chain, event))
        for event in steps[0]
        if all(event is not each and event["time"] >= each["time"] for each in chain)
    )


def list_scores(clicks, name):
    """As `offline score` gives them, with the clicked results as the relevant ones."""
    lists = defaultdict(set)
    for click in clicks:
        position = click["properties"].get("position")
        if click["request"] and type(position) is int and position >= 1:
            lists[click["request"]].add(position)
    for positions in lists.values():
        places = np.array(sorted(positions))
        topics, grades = np.zeros_like(places), np.ones(len(places))
        ranking = Ranking(places[-1:], topics, places, grades)
        yield Metric.named(name).of(ranking, Judgements(1, topics, grades)).item()
