"""The live tier is an incremental view of what the SQL defines, so both give the same report."""

import random
from functools import partial

import pytest

from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.summary import ArmSummary, Population
from evenhand_analysis.report.build import build_report
from evenhand_service.history.summaries import summarize
from tests.service.history.archives import archived, assert_close, published_fit
from tests.service.pipeline.rollup import world
from tests.service.pipeline.rollup.test_against_oracle import run, small_sizes  # noqa: F401


def comparable(summary):
    """Without what only the order of arrival decides: empty entries, examples and the rows of a band."""

    def arm(own):
        quantiles = {key: bands for key, bands in own.quantiles.items() if bands}
        return ArmSummary(own.units, own.mixed_units, own.events, own.latency, own.moments, {}, quantiles)

    def population(each):
        arms = {name: arm(own) for name, own in each.arms.items()}
        return {name: own for name, own in arms.items() if own.units or own.events}

    return {
        name: population(each) if isinstance(each, Population) else each
        for name, each in vars(summary).items()
    }


@pytest.mark.parametrize("seed", range(6))
def test_live_and_sql_summaries_and_verdicts_are_equal(tmp_path, engine, seed):
    rng = random.Random(seed)
    records = world.records(rng, rng.choice([300, 900]), units=rng.choice([8, 80]))
    records += [record for record in rng.sample(records, 40) if record["id"]]
    rng.shuffle(records)
    versions = world.versions()[: rng.randint(2, 7)]
    snapshot, version = archived(tmp_path, records), versions[-1]
    fit = partial(published_fit, engine, snapshot, now_ms=world.NOW_MS)
    published = run(tmp_path, rng, records, versions, erasing=False, fit=fit)
    for phase in version.running_phases:
        spec = PhaseSpec.of(phase, version)
        live = world.summary_of(published, version, phase)
        sql = summarize(engine, snapshot, spec, spec.deciding, world.NOW_MS, whole=True)
        assert_close(comparable(live), comparable(sql))
        deciding = {name: spec.metrics[name] for name in (spec.primary, *spec.guardrails)}
        reports = [
            build_report(phase, deciding, each, Completeness(world.NOW_MS), now_ms=world.NOW_MS)
            for each in (live, sql)
        ]
        assert (
            len({(each.verdict.decision, *(c.status for c in each.health.values())) for each in reports}) == 1
        )
