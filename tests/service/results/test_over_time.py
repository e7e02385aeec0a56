"""A fading effect, an effect on one surface and an interaction, from events to reports on a real server."""

import json
import random

import pytest

from evenhand_service.runtime.clock import now_ms
from tests.service.results.aged import ARMS, DAY_MS, config
from tests.support.waiting import eventually


def browsing(started_ms, units=2000, visits=4):
    """Users alternate between two surfaces, and are in two experiments.

    `trial` raises clicks by 40% on the first day, and lowers them by 8% after. `banner` doubles purchases on
    one surface, on average, and does more in the treatment of `trial`.
    """
    rng, end_ms = random.Random(0), now_ms() - 5000
    for number in range(units):
        trial, banner, first_ms = number % 2, number // 2 % 2, rng.randrange(started_ms, end_ms)
        arms = {"arms": [f"trial:1:{ARMS[trial]}", f"banner:1:{ARMS[banner]}"]}
        ages_ms = [*range(0, 10 * visits, 10), *(rng.randrange(7 * DAY_MS) for _ in range(visits))]
        for visit, age_ms in enumerate(each for each in ages_ms if first_ms + each < end_ms):
            search, time_ms = (number // 4 + visit) % 2, first_ms + age_ms
            carried = {"dimensions": [f"surface={('home', 'search')[search]}"]}
            yield "exposure", f"u{number}", time_ms, carried | arms
            if rng.random() < 0.3 * (1 + trial * (0.4 if age_ms < DAY_MS else -0.08)):
                yield "click", f"u{number}", time_ms + 1, carried
            if rng.random() < 0.3 * (1 + banner * search * (0.4, 1.6)[trial]):
                yield "purchase", f"u{number}", time_ms + 1, carried


def run(site):
    started_ms, tree = now_ms() - 8 * DAY_MS, json.loads(config(names=("trial", "banner")))
    tree["layers"]["banner"]["experiments"]["banner"]["primary"] = "revenue"
    tree["metrics"]["revenue"]["better"] = "higher"
    site.apply(json.dumps(tree | {"dimensions": ["surface"]}), started_ms)
    site.log(browsing(started_ms))
    site.start()


def report_of(site, name):
    return eventually(
        lambda: (
            (found := site.report(name))["complete"] and found["trend"] and found["interactions"] and found
        )
    )


def lifts(site, name, by):
    report = eventually(lambda: not (found := site.report(name, by=by))["breakdown"]["pending"] and found)
    results = {
        value: each["metrics"][report["primary"]] for value, each in report["breakdown"]["segments"].items()
    }
    return report["breakdown"], {
        value: each["comparisons"]["treatment"]["lift"] for value, each in results.items()
    }


def test_a_fade_an_interaction_and_an_effect_on_one_surface_are_found(site):
    run(site)
    report = report_of(site, "trial")
    assert report["metrics"]["ctr"]["comparisons"]["treatment"]["outcome"] == "better"
    assert report["verdict"]["decision"] == "keep_running" and "is fading" in report["verdict"]["reason"]
    assert "ship" not in [each["decision"] for each in report["timeline"]["decisions"]]
    assert report["health"]["interactions"]["status"] == "pass"
    found, by_day = lifts(site, "trial", "days_since_exposure")
    assert list(by_day) == list("0123456") and found["heterogeneity"]["ctr"]["treatment"]["differs"]
    charted = report["trend"]["by_days_since_exposure"]["0"]["comparisons"]["treatment"]["lift"]
    assert charted == pytest.approx(by_day["0"]) == pytest.approx(0.4, abs=0.1)
    page = site.server.admin.get("/experiments/trial").text
    assert "Lift in ctr by date" in page and "Lift in ctr by days since exposure" in page
    assert "Running lift" not in page
    for by in ("date", "days_since_exposure", "surface", "property%3Asurface", "experiment%3Abanner"):
        assert f"by={by}#" in page

    [interaction] = report_of(site, "banner")["interactions"]
    assert (interaction["experiment"], interaction["test"]["differs"]) == ("trial", True)
    assert lifts(site, "banner", "experiment:trial")[1] == pytest.approx(
        {"control": 0.2, "treatment": 0.8}, abs=0.15
    )
    by_units, alike = lifts(site, "banner", "surface")
    assert (
        alike == pytest.approx({"home": 0.5, "search": 0.5}, abs=0.15)
        and "property:surface" in by_units["note"]
    )
    by_events, apart = lifts(site, "banner", "property:surface")
    assert apart == pytest.approx({"home": 0, "search": 1}, abs=0.15) and "differs by" in by_events["summary"]
    assert "differs by property:surface" in site.server.admin.get("/experiments/banner?property=surface").text
