"""Regression adjustment and the automatic cap on a running server, from an import to an erasure."""

import numpy as np
import pytest

from evenhand.durations import DAY_MS
from evenhand.protocol.records import unit_key
from evenhand_service.pipeline.archive import predictions
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.clock import now_ms
from tests.service.tables.helpers import exposure, send
from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

CONFIG = """
dimensions: [plan]
metrics:
  revenue: {sum: purchase, better: higher}
  takings: {sum: [purchase, unused], better: higher}
layers:
  ranking: {experiments: {x: {traffic: 1, primary: revenue, arms: [{name: old}, {name: new}]}}}
"""
UNITS = 1500


def test_both_tiers_adjust_by_old_history_and_dimensions_and_forget_an_erased_unit(tmp_path):
    def run(*arguments):
        return evenhand(*arguments, "--url", server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout

    def agreeing(units, removed):
        """The live metric, once it is as the same one from history."""
        metrics = server.admin.get("/v1/experiments/x/results").json()["metrics"]
        live, queried = (metrics[name]["comparisons"]["new"] for name in ("revenue", "takings"))
        if sum(metrics["revenue"]["units"].values()) == units and live["cuped"] and queried["cuped"]:
            same = (live["lift"], live["se"]) == pytest.approx((queried["lift"], queried["se"]))
            return same and live["cuped"]["variance_removed"] > removed and metrics["revenue"]
        return None

    def published_keys():
        storage = Storage(str(server.data_dir / "archive"), "evenhand")
        return {key for name in predictions.names(storage) for key in predictions.read(storage, name).keys}

    rng = np.random.default_rng(0)
    habits, paying = rng.lognormal(3, 0.5, UNITS), rng.random(UNITS) < 0.5
    spent = habits + 20 * paying + rng.normal(0, 2, UNITS)
    spent[0] = 400
    rows = [f"purchase,u{n},{now_ms() - 60 * DAY_MS},{each}" for n, each in enumerate(habits + 20)]
    (tmp_path / "old.csv").write_text("\n".join(["type,unit,time,value", *rows]))
    events = []
    for n in range(UNITS):
        events.append(exposure(f"u{n}", "x", ["old", "new"][n % 2], attributes={"plan": str(paying[n])}))
        events.append({"type": "purchase", "unit": f"u{n}", "value": spent[n]})
    with Server(tmp_path / "node", partitions=3) as server:
        server.apply(CONFIG)
        send(server, events)
        by_dimension = eventually(lambda: agreeing(UNITS, 0.15))
        assert by_dimension["comparisons"]["new"]["summary"].endswith("), adjusted")
        assert by_dimension["comparisons"]["new"]["cuped"]["variance_removed"] < 0.5

        run("import", tmp_path / "old.csv")
        result = eventually(lambda: agreeing(UNITS, 0.9))
        assert result["values"] == pytest.approx({"old": spent[::2].mean(), "new": spent[1::2].mean()})
        assert result["automatic_cap"] == pytest.approx(np.quantile(habits + 20, 0.999), rel=1e-5)
        unadjusted = result["comparisons"]["new"]["cuped"]["unadjusted"]
        assert unadjusted["difference"] == pytest.approx(spent[1::2].mean() - spent[::2].mean())
        assert "), adjusted and capped" in run("results", "x")

        assert unit_key("user", "u7") in published_keys()
        run("erase", "u7")
        eventually(lambda: agreeing(UNITS - 1, 0.9))
        assert published_keys() == {unit_key("user", f"u{n}") for n in range(UNITS) if n != 7}

        assert server.stop() == 0
        for path in (server.data_dir / "archive" / "evenhand" / predictions.DIRECTORY).iterdir():
            path.write_bytes(b"damaged")
        server.start()
        eventually(lambda: agreeing(UNITS - 1, 0.9))
