"""Summaries and reports from arrays of per-unit values, through the product's own sums."""

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.config.model import Experiment
from evenhand.durations import DAY_MS
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.histogram import BUCKETS, Histogram, QuantileSums, bucket_of, quantile_steps
from evenhand_analysis.aggregates.moments import Moments, sum_moments
from evenhand_analysis.aggregates.outliers import MomentsBySize, size_band, unit_band
from evenhand_analysis.aggregates.summary import ArmSummary, EventTotals, Population, Summary
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_analysis.report.build import build_report
from evenhand_analysis.stats.estimates import Pair, Sample
from evenhand_analysis.stats.quantiles import NO_OBSERVATIONS

START_MS = 1_800_000_000_000
METRICS = {
    "ctr": Metric(ratio=("click", "exposure"), better="higher"),
    "bought": Metric(any="purchase", better="higher"),
    "revenue": Metric(sum="purchase", better="higher"),
    "errors": Metric(count="error", better="lower"),
    "latency_p95": Metric(quantile=0.95, of="latency", better="lower"),
}


def running_sums(y, d=None, history=None, looks=1):
    """`Moments.sums` after each of `looks` equal batches of units."""
    zeros = np.zeros(len(y))
    variables = [np.asarray(y, float), zeros + (1 if d is None else d), *(history or [zeros] * 3)]
    return sum_moments(np.arange(len(y)) * looks // max(len(y), 1), looks, variables, zeros > 0).cumsum(0)


def sample(y, d=None, history=None):
    return Sample(Moments(running_sums(y, d, history)[0]))


def pair(control, treatment):
    return Pair(sample(control), sample(treatment))


def measured(metric, *totals, earlier=None, cap=None, tail=0.0):
    """An arm with one metric, from each of its events' totals by unit."""
    totals = [np.asarray(each, float) for each in totals]
    zeros = np.zeros(len(totals[0]))
    variables = unit_variables(metric, totals, earlier and [*[*earlier, zeros][:2], zeros + 1], cap)
    bands, groups = np.unique(
        unit_band(*variables.uncapped, counts=metric.kind != "sum"), return_inverse=True
    )
    order = np.argsort(groups, kind="stable")
    sums = sum_moments(groups[order], len(bands), *variables.take(order))
    return ArmSummary(
        moments={metric.key: Moments(sums.sum(0), cap=cap or 0.0, tail=tail)},
        moments_by_size={metric.key: MomentsBySize(bands.astype(float), sums)},
        events={
            e: EventTotals(np.count_nonzero(t), t.sum())
            for e, t in zip(metric.events, totals, strict=True)
            if e != "exposure"
        },
    )


def timed(units, values, metric=METRICS["latency_p95"]):
    """An arm with one quantile metric, from each observation's unit and value."""
    buckets = bucket_of(np.asarray(values, float))
    order = np.argsort(units * BUCKETS + buckets)
    units, buckets = units[order], buckets[order]
    steps = quantile_steps(units, np.ones_like(units), metric.limit)
    bands = size_band(np.bincount(units), counts=True)[units]
    by_band = {
        str(band): QuantileSums.of(
            np.array([np.bincount(buckets, each * (bands == band), BUCKETS) for each in steps])
        )
        for band in np.flatnonzero(np.bincount(bands))
    }
    return ArmSummary(
        quantiles={metric.key: by_band},
        latency=Histogram.of(np.bincount(buckets, minlength=BUCKETS)),
        events={"latency": EventTotals(len(units), float(np.sum(values)))},
    )


def quantile_sums(summary, metric=METRICS["latency_p95"]):
    """Of all bands together."""
    return sum(summary.quantiles.get(metric.key, {}).values(), NO_OBSERVATIONS)


def arm(units, *parts, exposures=None, mixed_units=0):
    exposures = exposures or units
    return sum(parts, ArmSummary(units, mixed_units, {"exposure": EventTotals(exposures, exposures)}))


def binary(units, successes):
    return measured(METRICS["bought"], np.arange(units) < successes)


def phase_of(arms=("control", "treatment"), phase=None, **experiment):
    arms = [each if isinstance(each, dict) else {"name": each} for each in arms]
    definition = Experiment.model_validate({"traffic": 1, "arms": arms, "primary": "bought"} | experiment)
    fields = {"experiment": "two-tower", "phase": 1, "layer": "ranking", "unit_type": "user"}
    return Phase(**fields | (phase or {}), definition=definition, started_ms=START_MS)


def report_of(arms, phase=None, *, days=8, coverage=None, summary=None, metrics=None, **options):
    """`arms` are in the phase's order. `coverage` and `summary` are further fields of each."""
    phase, now_ms = phase or phase_of(), START_MS + round(days * DAY_MS)
    definition = phase.definition
    names = [each.name for each in definition.arms]
    chosen = (definition.lead_metric, *definition.guardrails, *(definition.metrics or ()))
    return build_report(
        phase,
        {name: (METRICS | (metrics or {}))[name] for name in chosen},
        Summary(Population(dict(zip(names, arms, strict=False))), **summary or {}),
        Completeness(**{"as_of_ms": now_ms} | (coverage or {})),
        now_ms=now_ms,
        **options,
    )


def requests(rng, users, slowdown=1.0):
    """Each request's user and latency. Users differ in activity and in speed."""
    units = np.repeat(np.arange(users), np.ceil(rng.lognormal(1.5, 1, users)).astype(int))
    return units, slowdown * 40 * rng.lognormal(0, 0.4, users)[units] * rng.lognormal(0, 0.35, len(units))


def within_error(observed, expected, runs, reference_runs=10_000):
    """Three Monte Carlo standard errors of a rate, counting the reference's own."""
    return abs(observed - expected) <= 3 * np.sqrt(
        expected * (1 - expected) * (1 / runs + 1 / reference_runs)
    )


def at_most(observed, limit, runs):
    return observed <= limit + 3 * np.sqrt(limit * (1 - limit) / runs)
