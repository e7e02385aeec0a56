"""`analyze`, against independent arithmetic."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.moments import sum_moments
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.table_sums import Quotient, Sums, Units
from evenhand_service.tables import frames, units
from evenhand_service.tables.analyze import analyze
from tests.support.evenhand import evenhand

ASKED = {"arm": "arm", "control": "old"}


def people(count=4000, lift=0.0, new_share=0.5):
    rng = np.random.default_rng(1)
    new, before = rng.random(count) < new_share, rng.gamma(4, 5, count)
    return {
        "user": np.arange(count),
        "arm": np.where(new, "new", "old"),
        "before": before,
        "spend": (before + rng.normal(0, 3, count)) * (1 + lift * new),
        "errors": rng.poisson(1 + 10 * lift * new),
        "visits": 1 + rng.poisson(2, count),
        "country": rng.choice(["DE", "US", ""], count),
    }


def test_rows_of_one_unit_are_clustered_however_they_are_batched(monkeypatch):
    monkeypatch.setattr(frames, "BATCH_ROWS", 500)
    monkeypatch.setattr(units, "_MERGE_ROWS", 0)
    each, rng = people(300), np.random.default_rng(2)
    user = rng.integers(0, 300, 6000)
    rows = {"user": user, "arm": each["arm"][user], "spend": each["spend"][user] + rng.normal(size=6000)}
    report = analyze(pa.table(rows), **ASKED, unit="user", metrics=["spend", "spend/user"])
    treated = sm.add_constant(1.0 * (rows["arm"] == "new"))
    fit = sm.OLS(rows["spend"], treated).fit(cov_type="cluster", cov_kwds={"groups": user})
    found = report.metrics["spend"].comparisons["new"]
    assert found.difference == pytest.approx(fit.params[1])
    assert found.se == pytest.approx(fit.bse[1], rel=0.005)
    totals = np.bincount(user, rows["spend"])
    assert report.metrics["spend/user"].values["old"] == pytest.approx(totals[each["arm"] == "old"].mean())


def test_a_covariate_with_gaps_adjusts_as_a_regression_does():
    data = people(lift=0.02)
    known = data["user"] % 4 > 0
    table = pa.table(data | {"before": pa.array(data["before"], mask=~known)})
    found = analyze(table, **ASKED, metrics=["spend"], covariate="before").metrics["spend"].comparisons["new"]
    design = np.column_stack([data["arm"] == "new", data["before"] * known, known])
    fit = sm.OLS(data["spend"], sm.add_constant(design)).fit(cov_type="HC2")
    assert found.difference == pytest.approx(fit.params[1], abs=0.02 * found.se)
    assert found.se == pytest.approx(fit.bse[1], rel=0.005)
    assert found.cuped.variance_removed > 0.6


def test_a_tables_sums_are_those_that_the_rollup_would_make():
    data = {name: people()[name].astype(float) for name in ("user", "spend", "visits", "before", "errors")}
    known, arm = data["user"] % 4 > 0, (data["user"] >= 1000).astype(int)
    sums = Sums({"m": Quotient("spend", "visits")}, Quotient("before", "errors"))
    sums.add(Units(arm, data | {"before": np.where(known, data["before"], np.nan)}))
    variables = [data["spend"], data["visits"], data["before"] * known, data["errors"] * known, 1.0 * known]
    for cell, wanted in enumerate(sum_moments(arm, 2, variables, arm < 0)):
        assert sums.cells[cell].moments["m"].sums == pytest.approx(wanted)


def test_the_verdict_follows_direction_guardrails_and_weights():
    def decision(data, **more):
        return analyze(pa.table(data), **ASKED, metrics=["spend"], **more).verdict.decision

    assert decision(people()) == "inconclusive"
    assert decision(people(lift=0.1)) == "ship"
    assert decision(people(lift=0.1), lower_is_better=["spend"]) == "hold"
    assert decision(people(lift=0.1), guardrails={"errors/visits": 0.1}) == "hold"
    assert decision(people(lift=0.1), guardrails={"visits": -0.2}) == "ship"
    assert decision(people(lift=0.2, new_share=0.2)) == "hold"
    assert decision(people(lift=0.2, new_share=0.2), weights={"old": 4, "new": 1}) == "ship"


def test_a_breakdown_keeps_rows_with_no_value():
    data = people()
    segments = analyze(pa.table(data), **ASKED, metrics=["spend"], by="country").breakdown.segments
    assert set(segments) == {"DE", "US", "(none)"}
    chosen = (data["country"] == "") & (data["arm"] == "new")
    assert segments["(none)"].metrics["spend"].values["new"] == pytest.approx(data["spend"][chosen].mean())


def test_a_unit_in_two_arms_counts_in_its_first_and_is_reported():
    rows = pa.table({"user": [1, 2, 1], "arm": ["new", "old", "old"], "spend": [1, 5, 3]})
    report = analyze(rows, **ASKED, unit="user", metrics=["spend"])
    assert report.metrics["spend"].values == {"old": 5, "new": 2}
    assert (report.health["mixed_units"].status, report.verdict.decision) == ("fail", "hold")


@pytest.mark.parametrize("data", [people(), people(lift=0.1), people(new_share=0.3), people(3)])
def test_a_report_on_a_table_says_nothing_of_time_or_the_service(data):
    report = analyze(pa.table(data), **ASKED, metrics=["spend"], mde=0.01)
    assert (report.started, report.as_of, set(report.health)) == (None, None, {"srm", "mixed_units"})
    for text in (terminal.render(report), markdown.render(report)):
        assert not re.search(r"(?i)phase|layer|partition|\blag\b|days|running|stopped|exposure|1970", text)


@pytest.mark.parametrize(
    ("changes", "asked", "cause"),
    [
        ({}, {"control": "olf"}, 'No row has "olf" for arm. Did you mean "old"'),
        ({"arm": ["old", "old", "old"]}, {}, "needs another arm"),
        ({"arm": ["old", "new", "New"]}, {}, "Spell each arm one way"),
        ({"arm": ["old", "new", ""]}, {}, "row 3: arm is empty"),
        ({"spend": [1, 1e300, 1]}, {}, "row 2: spend is 1e"),
        ({"visits": [1, 1, -1]}, {"metrics": ["spend/visits"]}, "row 3: .* cannot be negative"),
        ({"user": [1, 2, 1]}, {"unit": "user", "covariate": "before"}, 'unit "1" has both'),
        ({}, {"covariate": "spend"}, "from before the experiment"),
        ({}, {"weights": {"old": 2}}, 'no weight for "new"'),
        ({}, {"lower_is_better": ["spent"]}, "not among the metrics"),
        ({}, {"guardrails": {"errors": 0}}, "give a rise"),
        ({}, {"mde": float("nan")}, "The mde is nan"),
    ],
)
def test_a_question_that_the_table_cannot_answer_is_refused(changes, asked, cause):
    table = pa.table(people(3) | {"arm": ["old", "new", "new"]} | changes)
    with pytest.raises(InvalidInput, match=cause):
        analyze(table, **ASKED | {"metrics": ["spend"]} | asked)


def test_an_id_column_given_as_the_arm_is_refused_at_once():
    with pytest.raises(InvalidInput, match=r"row 101: .* over 100 different values"):
        analyze(pa.table(people()), arm="user", control="0", metrics=["spend"])


def test_the_command_prints_the_report_that_the_function_returns(tmp_path):
    pq.write_table(pa.table(people(lift=0.1)), path := tmp_path / "t.parquet")
    options = "--arm arm --control old --metric spend --weight old=1 --weight new=1 --guardrail errors=0.1"
    printed = json.loads(evenhand("analyze", path, *options.split(), "--json").stdout)
    assert printed == analyze(path, **ASKED, metrics=["spend"], guardrails={"errors": 0.1}).model_dump(
        mode="json"
    )
    assert 'no column "sp"' in evenhand("analyze", path, *options.split(), "--metric", "sp", status=1).stderr
