import json
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline.ope import evaluate_policies
from tests.analysis.offline.simulated import MISSING, PAYS, TARGET, TRUTH, bandit
from tests.service.offline.given import public, table, text
from tests.support.evenhand import evenhand

HEADER = "reward,propensity,target_propensity\n"
Z = 1.959963984540054


@pytest.fixture
def log():
    return bandit(np.random.default_rng(0))


def without_model(log):
    return {name: column for name, column in log.items() if not name.startswith("q_")}


@pytest.mark.parametrize("campaign", ["all", "women"])
def test_open_bandit_matches_its_references_and_is_unreliable(campaign):
    folder, expected = public("open_bandit")
    expected, path = expected["campaigns"][campaign], folder / f"ope_dr_{campaign}.csv"
    report = evaluate_policies(path)
    for name in ("ips", "snips", "dr"):
        assert report.estimates[name].value == approx(expected[name], rel=1e-9)
    ips = report.estimates["ips"]
    assert ips.value + np.array([-Z, Z]) * ips.se == approx(expected["ips_ci"], rel=1e-9)
    assert ips.interval[1] > expected["ips_ci"][1]
    for name in ("ess", "mean_weight", "max_weight"):
        assert getattr(report, name) == approx(expected[name], rel=1e-9)
    for clip, value in expected["clipped_ips"].items():
        assert evaluate_policies(path, clip=float(clip)).estimates["clipped"].value == approx(value, rel=1e-9)
    assert report.logging.value == approx(expected["bts_ctr"])
    assert not report.reliable
    assert "unreliable" in report.summary


def test_the_raw_open_bandit_log_needs_only_options():
    folder, expected = public("open_bandit")
    report = evaluate_policies(
        folder / "bts_all.csv",
        reward="click",
        propensity="propensity_score",
        uniform=80,
        action="item_id",
        context=["position"],
    )
    assert report.estimates["snips"].value == approx(expected["campaigns"]["all"]["snips"])
    # One of the 3 × 80 cells was never logged.
    assert report.unlogged_probability == approx(1 / 240, rel=0.05)


def test_intervals_and_differences_are_over_units_whose_rows_span_files(tmp_path, log):
    users = np.random.default_rng(1).integers(300, size=5000)
    log["reward"] = log["reward"] + users % 7
    for part, name in enumerate(["a.parquet", "b.csv", "c.parquet"]):
        table(tmp_path / f"log-{name}", unit=users[part::3], **{k: v[part::3] for k, v in log.items()})
    report = evaluate_policies(tmp_path / "log-*", clip=2)

    w, r, ones = log["target_propensity"] / log["propensity"], log["reward"], np.ones(5000)

    def residuals(y, d):
        y, d = np.bincount(users, y), np.bincount(users, d)
        return y.sum() / d.sum(), (y - y.sum() / d.sum() * d) / d.mean()

    def interval(value, residual):
        return value + np.array([-1, 1]) * Z * residual.std(ddof=1) / np.sqrt(300)

    logged, logged_residual = residuals(r, ones)
    terms = {
        "ips": (w * r, ones),
        "clipped": (np.minimum(w, 2) * r, ones),
        "snips": (w * r, w),
        "dr": (log["q_target"] + w * (r - log["q_logged"]), ones),
    }
    for name, (y, d) in terms.items():
        value, residual = residuals(y, d)
        own, difference = interval(value, residual), interval(value - logged, residual - logged_residual)
        assert (report.estimates[name].value, report.estimates[name].se) == approx(
            (value, np.ptp(own) / 2 / Z)
        )
        if name == "clipped":
            ips = report.estimates["ips"]
            own[1], difference[1] = ips.interval[1], ips.difference_interval[1]
        assert report.estimates[name].interval == approx(own)
        assert report.estimates[name].difference_interval == approx(difference)
    assert (report.rows, report.units, report.estimator) == (5000, 300, "dr")
    assert report.clipped_share == approx((w > 2).mean())
    assert report.ess == approx(w.sum() ** 2 / (w**2).sum())


def test_several_policies_in_one_pass_equal_each_alone(tmp_path, log):
    path = table(tmp_path / "log.parquet", same=log["propensity"], **log)
    both = evaluate_policies(path, targets=["target_propensity", "same"], q_targets=["q_target", "q_logged"])
    alone = evaluate_policies(path)
    assert both.estimates["dr"].interval == approx(alone.estimates["dr"].interval)
    assert both.reliable
    assert both.summary.startswith("This policy earns more")
    same = both.policies["same"]
    assert (same.reliable, same.ess, same.estimates["snips"].difference_interval) == (True, 5000, (0, 0))
    assert same.summary.startswith("This does not show an improvement")


def test_one_policy_s_reward_model_is_not_lent_to_another(tmp_path, log):
    report = evaluate_policies(table(tmp_path / "a.csv", other=log["propensity"], **log), targets=["other"])
    assert report.estimator == "snips"
    assert "q_target column was not used" in report.notes[-1]
    log["renamed"] = log.pop("target_propensity")
    assert evaluate_policies(table(tmp_path / "b.csv", **log), targets=["renamed"]).estimator == "dr"


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({"target_propensity": np.zeros(5000)}, "ess"),
        ({"reward": np.zeros(5000)}, "evidence"),
        ({"unit": np.arange(5000) % 99}, "evidence"),
        ({"propensity": np.full(5000, 0.1)}, "support"),
    ],
)
def test_a_log_that_cannot_support_an_estimate_is_unreliable(tmp_path, log, change, failed):
    report = evaluate_policies(table(tmp_path / "log.parquet", **log | change))
    assert not report.reliable
    assert report.checks[failed].status == "fail"


def test_no_weight_gives_null_and_one_row_no_interval(tmp_path):
    report = evaluate_policies(text(tmp_path / "log.csv", HEADER + "1,0.5,0\n"))
    assert report.estimates["snips"].value is None
    assert (report.estimates["ips"].value, report.estimates["ips"].interval) == (0, None)
    assert "dr" not in report.estimates


def test_a_cross_fitted_model_does_nearly_as_well_as_the_true_one(tmp_path, log):
    known = evaluate_policies(table(tmp_path / "known.parquet", **log)).estimates
    best = PAYS.argmax(axis=1)[log["context"]]
    path = table(tmp_path / "log.parquet", best=best, **without_model(log))
    report = evaluate_policies(
        path, targets=["target_propensity"], target_actions=["best"], action="action", context=["context"]
    )
    fitted = report.estimates["dr"]
    assert fitted.se == approx(known["dr"].se, rel=0.02)
    assert fitted.se < 0.75 * known["ips"].se
    assert fitted.value == approx(known["dr"].value, abs=fitted.se / 4)
    assert fitted.interval[0] < TRUTH < fitted.interval[1]
    greedy = report.policies["best"].estimates["dr"]
    assert greedy.value == approx(PAYS.max(axis=1).mean(), abs=3 * greedy.se)
    assert report.policies["best"].unlogged_probability == 0


@pytest.mark.calibrate
def test_a_cross_fitted_model_covers_when_users_repeat_and_ignoring_them_does_not(tmp_path):
    rng, counts, runs = np.random.default_rng(0), Counter(), 1000
    for _ in range(runs):
        log, users = bandit(rng), rng.integers(250, size=5000)
        log["reward"] += rng.normal(0, 0.5, 250)[users]
        path = table(tmp_path / "log.parquet", user=users, **log)
        for unit in ("user", None):
            report = evaluate_policies(path, unit=unit, action="action", context=["context"])
            low, high = report.estimates["dr"].interval
            counts[unit] += low <= TRUTH <= high
    print(counts)
    assert counts["user"] / runs == approx(0.95, abs=0.021)
    assert counts[None] / runs < 0.8


def test_cross_fitting_finds_the_probability_on_an_action_that_is_never_logged(tmp_path):
    log = without_model(bandit(np.random.default_rng(0), logging=MISSING))
    path = table(tmp_path / "log.parquet", last=np.full(5000, 3), **log)
    report = evaluate_policies(
        path, targets=["target_propensity"], target_actions=["last"], action="action", context=["context"]
    )
    assert report.unlogged_probability == approx(TARGET[log["context"], 3].mean())
    assert report.policies["last"].unlogged_probability == 1
    assert (report.reliable, report.checks["unlogged"].status) == (False, "warn")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("1,0.5,0.5\n0,0,0.5\n", {}, "line 3: propensity is 0"),
        ("1,1.5,0.5\n", {}, "line 2: propensity is 1.5"),
        ("1,1e-300,0.5\n", {}, "line 2: propensity is 1e-300"),
        ("1,0.5,0.5\n\n1,0.5,-0.1\n", {}, "line 4: target_propensity is -0.1"),
        ("1e300,0.5,0.5\n", {}, "line 2: reward is 1e"),
        ("1,0.5,0.5\n,0.5,0.5\n", {}, "line 3: reward is empty"),
        ("1,0.5,0.5\n", {"unit": "user"}, 'no column "user"'),
        ("1,0.5,0.5\n", {"clip": float("nan")}, "--clip is nan"),
        ("1,0.5,0.5\n", {"uniform": 0}, "--uniform is 0"),
        ("1,0.5,0.5\n", {"context": ["reward"]}, "need --action"),
        ("1,0.5,0.5\n", {"q_logged": "reward"}, "--q-target is given for 0 of 1"),
        ("1,0.5,0.5\n1,0.5,0.4\n", {"action": "reward"}, "line 3: target_propensity is 0.4.*--context"),
        ("1,0.5,0.7\n0,0.5,0.7\n", {"action": "reward"}, "adds up to 1.4"),
    ],
)
def test_bad_input_is_named(tmp_path, rows, options, message):
    with pytest.raises(InvalidInput, match=message):
        evaluate_policies(text(tmp_path / "log.csv", HEADER + rows), **options)


def test_the_command_prints_json_text_or_the_bad_line(tmp_path, log):
    path = table(tmp_path / "log.csv", **log)
    answer = json.loads(evenhand("ope", path, "--json").stdout)
    assert answer == evaluate_policies(path).model_dump(mode="json")
    assert list(answer["estimates"]) == ["ips", "clipped", "snips", "dr"]
    assert "  RELIABLE  This policy earns more" in evenhand("ope", path).stdout
    refused = evenhand("ope", text(tmp_path / "bad.csv", HEADER + "1,0,1\n"), status=1)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "line 2" in refused.stderr
