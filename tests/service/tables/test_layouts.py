"""`analyze` on tables as people have them: with gaps, as totals, split by arm, or with many segments."""

import json

import numpy as np
import pyarrow as pa
import pytest
from statsmodels.stats.proportion import proportions_ztest

from evenhand.errors import InvalidInput
from evenhand_analysis.report.left_out_rows import RowCounts, _imbalance
from evenhand_service.tables import frames, units
from evenhand_service.tables.analyze import analyze
from tests.service.tables.test_analyze import ASKED, people
from tests.service.tables.test_formats import saved, workbook, zipped
from tests.support.evenhand import evenhand

TOTALS = "arm,visitors,orders\na,20000,600\nb,20000,800\n"


@pytest.fixture
def report(tmp_path):
    def report(text, metric="y", **more):
        asked = {"arm": "arm", "control": "a", "metrics": [metric]} | more
        return analyze(saved(tmp_path / "t.csv", text), **asked)

    return report


@pytest.mark.parametrize(
    ("arms", "control", "shown"),
    [
        (["a", "a", "défi", "de\u0301fi"], "a", ["a", "défi"]),
        (["é", "é", "b", "b"], "e\u0301", ["é", "b"]),
        (["a", "a\u200b", "b c", "b\xa0 c\xa0"], "a", ["a", "b c"]),
        (["0.0", "0", "1.0", "1.0"], "0", ["0", "1"]),
        (["0", "0", "1", "1"], "0.0", ["0", "1"]),
        (["1.0", "1.0", "1.10", "1.10"], "1.0", ["1.0", "1.10"]),
    ],
)
def test_arms_that_look_alike_are_one(report, arms, control, shown):
    text = "arm,y\n" + "".join(f"{arm},{y}\n" for arm, y in zip(arms, [1, 3, 2, 4], strict=True))
    assert report(text, control=control).metrics["y"].values == dict(zip(shown, [2, 3], strict=True))


def test_a_unit_saved_as_a_float_is_the_same_unit(report):
    found = report("user,arm,y\n7,a,1\n7.0,a,3\n8.0,b,2\n", "y/user", unit="user")
    assert found.metrics["y/user"].values == {"a": 4, "b": 2}


def test_yes_and_no_are_a_rate(report):
    assert report("arm,y\na,Yes\na,No\nb,Yes\nb,Yes\n").metrics["y"].values == {"a": 0.5, "b": 1}


@pytest.mark.parametrize("gap", [";", "NaN;NaN", "n/a;7", "50;"])
def test_a_row_with_no_value_is_left_out_and_counted(report, gap):
    text = f"arm;clicks;orders\na;100;9\na;{gap}\na;100;11\nb;100;12\nb;100;14\nb;100;13\n"
    found = report(text, "orders/clicks")
    assert found.metrics["orders/clicks"].values == pytest.approx({"a": 0.10, "b": 0.13})
    check = found.health["missing_values"]
    assert (check.status, check.observed) == ("warn", {"orders/clicks:a": 1, "orders/clicks:b": 0})
    assert "1 of 3 in a and 0 of 3 in b" in check.detail


@pytest.mark.parametrize("unit", [None, "user"])
def test_a_metric_with_gaps_is_as_on_its_own_rows_and_leaves_the_others_alone(unit, monkeypatch):
    monkeypatch.setattr(frames, "BATCH_ROWS", 500)
    monkeypatch.setattr(units, "_MERGE_ROWS", 0)
    data = people()
    if unit:
        data["user"] = data["user"] // 3 * 2 + (data["arm"] == "new")
    row = np.arange(4000)
    known = (row < 500) | ((row >= 1000) & (row % 3 > 0))
    table = pa.table(data | {"visits": pa.array(data["visits"], mask=~known)})
    asked = ASKED | {"unit": unit, "covariate": None if unit else "before"}
    found = analyze(table, **asked, metrics=["spend", "visits", "spend/visits"])
    for name, rows in (
        ("spend", table),
        ("visits", table.filter(known)),
        ("spend/visits", table.filter(known)),
    ):
        ours, alone = found.metrics[name], analyze(rows, **asked, metrics=[name]).metrics[name]
        assert (ours.values, ours.units) == (pytest.approx(alone.values), alone.units)
        assert ours.comparisons["new"].se == pytest.approx(alone.comparisons["new"].se)


@pytest.mark.parametrize("lossy", ["old", "new"])
def test_values_that_go_missing_in_one_arm_withhold_the_verdict(lossy):
    data = people(lift=0.1)
    table = pa.table(
        data | {"gappy": pa.array(data["spend"], mask=(data["arm"] == lossy) & (data["user"] < 200))}
    )
    held = analyze(table, **ASKED, metrics=["gappy"])
    assert (held.health["missing_values"].status, held.verdict.decision) == ("fail", "hold")
    beside = analyze(table, **ASKED, metrics=["spend", "gappy"])
    assert (beside.health["missing_values"].status, beside.verdict.decision) == ("warn", "ship")
    assert "differ by more than chance" in beside.health["missing_values"].detail


def test_an_arm_with_no_values_fails_health_and_a_metric_with_none_is_refused(report):
    assert report("arm,y\n" + "a,1\na,2\nb,\nb,\n" * 100).health["missing_values"].status == "fail"
    with pytest.raises(InvalidInput, match="No row has a value for y"):
        report("arm,y\na,\nb,\nb,\n")


@pytest.mark.parametrize(("most_rows", "rate"), [(1, 0.01), (1, 0.9), (50, 0.1)])
def test_values_missing_at_random_rarely_raise_a_doubt_even_by_whole_units(most_rows, rate):
    rng = np.random.default_rng(0)

    def counts(size):
        rows = rng.integers(1, most_rows + 1, size)
        lost = rows * (rng.random(size) < rate)
        return RowCounts(rows.sum(), rows @ rows, lost.sum(), lost @ lost, rows @ lost)

    found = [_imbalance(counts(1800), counts(200), 0.001) for _ in range(500)]
    assert not any(each.decisive for each in found)
    assert sum(each.suspect for each in found) < 20


def test_totals_give_the_test_of_two_proportions(report):
    assert '--totals "visitors"' in report(TOTALS, "orders/visitors").verdict.reason
    daily = "arm,visitors,orders\na,5000,100\na,15000,500\na,,\nb,20000,800\n"
    assert '--totals "visitors"' in report(daily, "orders/visitors").verdict.reason
    each = pa.table(
        {"arm": np.repeat(["a", "b"], 20000), "y": np.arange(40000) % 20000 < np.repeat([600, 800], 20000)}
    )
    expanded = analyze(each, arm="arm", control="a", metrics=["y"]).metrics["y"].comparisons["b"]
    for text, metric in ((TOTALS, "orders/visitors"), (daily, "orders")):
        found = report(text, metric, totals="visitors")
        test = found.metrics[metric].comparisons["b"]
        assert found.verdict.decision == "ship"
        assert test.lift_interval == pytest.approx(expanded.lift_interval)
        assert test.fixed_horizon.p_value == pytest.approx(5.3e-8, rel=0.01)
        assert test.fixed_horizon.p_value == pytest.approx(
            proportions_ztest([600, 800], [20000] * 2)[1], rel=0.01
        )
    assert (
        report(TOTALS.replace("b,20000", "b,25000"), "orders", totals="visitors").health["srm"].status
        == "fail"
    )


@pytest.mark.parametrize(
    ("text", "more", "cause"),
    [
        (TOTALS + "b,10,11\n", {}, "line 4: orders is 11"),
        (TOTALS + "b,10,2.5\n", {}, "line 4: .* revenue needs a row for each unit"),
        (TOTALS + "Total,40000,1400\n", {}, 'line 4: "Total" sums the rows above it'),
        (TOTALS, {"metric": "visitors/orders"}, "not a share of visitors"),
        (TOTALS, {"unit": "arm"}, "each unit's own rows"),
    ],
)
def test_totals_that_are_not_counts_of_units_are_refused(report, text, more, cause):
    with pytest.raises(InvalidInput, match=cause):
        report(text, **{"metric": "orders", "totals": "visitors"} | more)


@pytest.mark.parametrize("unit", [None, "user"])
def test_the_smallest_segments_are_pooled_wherever_the_largest_come(unit):
    models = np.concatenate([np.arange(600), np.repeat(np.arange(351, 600), 3)])
    data = people(len(models)) | {"model": models}
    table = pa.table(data)
    if unit:  # Many rows do not make a segment large.
        table = pa.concat_tables([table, *[table[:1]] * 9])
    found = analyze(table, **ASKED, metrics=["spend"], by="model", unit=unit)
    segments = found.breakdown.segments
    assert set(segments) == {*map(str, range(351, 600)), "(other)"}
    assert sum(segments["(other)"].units.values()) == 351
    pooled = table.filter((table["model"].to_numpy() < 351) & (table["arm"].to_numpy() == "new"))
    assert segments["(other)"].metrics["spend"].values["new"] == pytest.approx(np.mean(pooled["spend"]))


def test_each_file_or_sheet_can_be_an_arm(tmp_path):
    a, b = "user,y\n1,1\n2,3\n", "y,user\n2,3\n4,4\n"
    for name in "ab":
        (tmp_path / name).mkdir()
    sheets = workbook(tmp_path / "t.xlsx", a=[["y"], [1], [3]], b=[["y"], [2], [4]])
    files = [saved(tmp_path / "a.csv", a), saved(tmp_path / "b.tsv", b)]
    folders = [saved(tmp_path / "a/t.csv", a), saved(tmp_path / "b/t.csv", b)]
    for data in (files, folders, sheets, zipped(tmp_path / "t.zip", {"a.csv": a, "b.csv": b})):
        assert analyze(data, control="a", metrics=["y"]).metrics["y"].values == {"a": 2, "b": 3}
    for data in (files, sheets):
        with pytest.raises(InvalidInput, match="If each is one arm, leave out --arm"):
            analyze(data, arm="arm", control="a", metrics=["y"])
    for text, cause in (
        (a + "Total,4\n", "line 4: .* sums the rows"),
        ("user,y\n", '"c" has a header but no'),
    ):
        with pytest.raises(InvalidInput, match=cause):
            analyze([*files, saved(tmp_path / "c.csv", text)], control="a", metrics=["y"])
    with pytest.raises(InvalidInput, match="Name the column of arms in --arm"):
        analyze(files[0], control="a", metrics=["y"])


def test_the_command_takes_the_options_of_reading(tmp_path):
    path = saved(tmp_path / "t.txt", "arm:n:y\na:20.000:600\né:20.000:800\n".encode("utf-16"))
    options = "--arm arm --control a --metric y --totals n --encoding utf-16 --delimiter : --decimal , --json"
    printed = json.loads(evenhand("analyze", path, *options.split()).stdout)
    assert printed["metrics"]["y"]["values"] == {"a": 0.03, "é": 0.04}


@pytest.mark.parametrize(
    ("above", "below", "row"),
    [
        ([], [[None, 78.6]], 14),
        ([], [["Summe", 78.6], ["Mittel", 6.55], ["n", 12], [], ["Source: shop"]], 14),
        ([["All", 78.6]], [], 2),
    ],
)
def test_a_row_that_sums_an_arms_sheet_is_refused_whatever_its_name(tmp_path, above, below, row):
    head, rows = ["user", "y"], [[f"u{n}", n + 0.05] for n in range(1, 13)]
    path = workbook(tmp_path / "t.xlsx", a=[head, *rows], b=[head, *above, *rows, *below])
    with pytest.raises(InvalidInput, match=f'sheet "b", row {row}: y is the sum'):
        analyze(path, control="a", metrics=["y"])


def test_a_unit_whose_count_equals_a_few_others_is_no_total(tmp_path):
    files = [saved(tmp_path / f"{arm}.csv", "y\n1\n0\n1\n2\n4\n") for arm in "ab"]
    assert analyze(files, control="a", metrics=["y"]).metrics["y"].values == {"a": 1.6, "b": 1.6}


def test_totals_neither_count_units_twice_nor_lose_them(report):
    text = "arm,land,n,y\na,DE,900,30\nb,DE,900,40\na,FR,100,10\nb,FR,100,10\n"
    assert report(text + "a,US,1000,20\n", totals="n").metrics["y"].values == {"a": 0.03, "b": 0.05}
    for last, cause in (
        ("b,All,1000,50", "n is the sum"),
        ("a,US,5000,", "y is empty. With --totals"),
        ("a,US,,7", "n is empty. With --totals"),
    ):
        with pytest.raises(InvalidInput, match=f"line 6: {cause}"):
            report(f"{text}{last}\n", totals="n")


def test_rows_with_no_unit_do_not_become_one_unit(report):
    text = "user,arm,y\nNA,a,1\nNA,a,3\nu2,b,3\n"
    assert report(text, unit="user").metrics["y"].values == {"a": 2, "b": 3}
    with pytest.raises(InvalidInput, match='user is "NULL" in several arms'):
        report(text + "NULL,a,9\nNULL,b,9\n", unit="user")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "user,arm,y\n1E+17,a,1\n"),
        ("t.csv", "user,arm,y\n123456789012345680.0,a,1\n"),
        ("t.jsonl", '{"user": 1.2345678901234568e+17, "arm": "a", "y": 1}'),
    ],
)
def test_units_that_were_saved_as_long_floats_are_refused(tmp_path, name, text):
    with pytest.raises(InvalidInput, match="lost digits"):
        analyze(saved(tmp_path / name, text), arm="arm", control="a", metrics=["y"], unit="user")


@pytest.mark.parametrize(
    "text", ["arm\ty\trate\na\t1.234\t0,5\nb\t999\t1\n", 'arm,y,rate\na,1.234,"0,5"\nb,999,1\n']
)
def test_a_decimal_comma_in_any_column_puts_a_point_in_doubt(report, text):
    with pytest.raises(InvalidInput, match="Give --decimal"):
        report(text)
    assert report(text, decimal=",").metrics["y"].values == {"a": 1234, "b": 999}


def test_text_in_a_workbook_does_not_change_its_numbers(tmp_path):
    path = workbook(tmp_path / "t.xlsx", s=[["arm", "y"], ["a", "0,5"], ["b", 1.234]])
    asked = {"arm": "arm", "control": "a", "metrics": ["y"]}
    with pytest.raises(InvalidInput, match=r"row 3: .* name it in --decimal"):
        analyze(path, **asked)
    assert analyze(path, **asked, decimal=",").metrics["y"].values == {"a": 0.5, "b": 1.234}


def test_an_arms_file_may_be_one_column_with_decimal_commas(tmp_path):
    files = [saved(tmp_path / "a.csv", "y\n1,5\n2,5\n"), saved(tmp_path / "b.csv", "y\n3\n3,5\n")]
    with pytest.raises(InvalidInput, match="give --decimal ','"):
        analyze(files, control="a", metrics=["y"])
    assert analyze(files, control="a", metrics=["y"], decimal=",").metrics["y"].values == {"a": 2, "b": 3.25}


def test_a_workbook_for_each_arm_has_the_files_name(tmp_path):
    files = [
        workbook(tmp_path / "a.xlsx", Data=[["y"], [1]]),
        workbook(tmp_path / "b.xlsx", Out=[["y"], [2]]),
    ]
    assert analyze(files, control="a", metrics=["y"]).metrics["y"].values == {"a": 1, "b": 2}
