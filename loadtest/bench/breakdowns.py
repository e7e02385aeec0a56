"""How long each kind of breakdown takes, from the first request: for the primary metric, and for all."""

import time
from collections.abc import Iterator
from typing import Any

from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer

EXPERIMENT = running_name(0)
BREAKDOWNS = ("country", "property:platform", "date", "days_since_exposure", f"experiment:{running_name(1)}")
TARGET_S = 5


def measure(bench: Bench) -> Iterator[Row]:
    with serving(bench, settled(bench, four_weeks(bench.events))) as deployment:
        # These are kept in the background.
        wait_for(
            "the trend",
            lambda: (found := deployment.report(EXPERIMENT))["trend"] and found["interactions"],
            1,
        )
        for by in BREAKDOWNS:
            deployment.wait_until_history_rests()
            first_s, all_s, report = _break_down(deployment, by)
            _check(by, report)
            yield Row(
                f"By {by}: the primary metric", f"{first_s:.1f} s", f"{TARGET_S} s", first_s <= TARGET_S
            )
            metrics = len(next(iter(report["breakdown"]["segments"].values()))["metrics"])
            yield Row(f"By {by}: all {metrics} metrics", f"{all_s:.1f} s")


def _break_down(deployment: Deployment, by: str) -> tuple[float, float, dict[str, Any]]:
    def answered(whole: bool) -> dict[str, Any] | None:
        report = deployment.report(EXPERIMENT, by=by)
        found = report["breakdown"]
        return report if found["segments"] and not (whole and found["pending"]) else None

    began = time.monotonic()
    wait_for(f"the primary metric by {by}", lambda: answered(False), 0.1)
    first_s = time.monotonic() - began
    report = wait_for(f"every metric by {by}", lambda: answered(True), 0.5)
    return first_s, time.monotonic() - began, report


def _check(by: str, report: dict[str, Any]) -> None:
    """However they are split, the segments' clicks add up to the live tier's count."""
    for arm, own in report["arms"].items():
        results = [each["metrics"]["clicks"] for each in report["breakdown"]["segments"].values()]
        found = round(sum((each["values"][arm] or 0) * each["units"][arm] for each in results))
        if found != (due := own["events"]["click"]["count"]):
            raise WrongAnswer(f"the segments by {by} hold {found} of {arm}'s {due} clicks")
