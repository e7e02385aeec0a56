"""The overview and the search, in Chromium."""

import json
import re
from functools import partial

import pytest
from playwright.sync_api import expect

from evenhand.versions import edits
from evenhand_service.results.overview import ENDED_DIGESTS, Lead, ResultDigest
from evenhand_service.runtime.clock import now_ms
from tests.assignment.configs import experiment
from tests.service.api.harness import running_worker
from tests.support.browser import sign_in

PAST = 60
DATED = r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)? UTC"


def config(**ending):
    past = {f"past-{n}": experiment(0.01, owner=f"owner-{n % 2}", **ending) for n in range(PAST)}
    guarded = {
        name: experiment(0.1, guardrails={"latency_p95": 0.1, "errors": 0.5}) for name in ("slow", "few")
    }
    layers = {"old": {"experiments": past}, "new": {"experiments": guarded}}
    for layer in layers.values():
        for each in layer["experiments"].values():
            each["arms"] = [{"name": "control"}, {"name": "treatment"}]
    return json.dumps({"metrics": {"errors": {"any": "error", "better": "lower"}}, "layers": layers})


def harm(metric, control, treatment, margin):
    statistics = {"control": control, "treatment": treatment, "margin": margin}
    return {"metric": metric, "arm": "treatment", "reason": "As tested.", "statistics": statistics}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Two guardrails halt `slow`, whose primary metric is far ahead, and `few`, which has 13 units."""
    with running_worker(tmp_path_factory.mktemp("listings"), config=config()) as worker:
        worker.admin.put("/v1/config", content=config(status="stopped")).raise_for_status()
        evidence = [harm("latency_p95", 72.49, 100.8, 0.1), harm("errors", 0.02, 0.05, 0.5)]
        leads = {"slow": ("better", "+35% (+14% to +59%)"), "few": ("too_early", "+16.7% (to +286,540%)")}
        for name, (outcome, summary) in leads.items():
            halt = partial(edits.halt, experiment=name, author="guardrail", reason="As tested.")
            worker.runtime.config_sync.commit(partial(halt, evidence=evidence, now_ms=now_ms()))
            lead = Lead(metric="ctr", arm="treatment", outcome=outcome, summary=summary)
            digest = ResultDigest(as_of=None, decision="hold", reason="", units=13, progress=None, lead=lead)
            worker.runtime.store.put_note(ENDED_DIGESTS, f"{name}:1", digest.model_dump_json().encode())
        yield worker


@pytest.fixture
def visit(page, worker):
    sign_in(page, worker.admin)
    return lambda path: page.goto(f"{worker.admin.base_url}{path}")


def test_a_halt_comes_first_with_every_reason_in_plain_words_and_each_figure_dated(page, visit):
    reasons = [
        "The time that 95% of requests stay under (latency_p95) was 39.1% worse in treatment: 100.8 ms, "
        "against 72.49 ms in the control. The limit is 10%.",
        "The share of units with any error (errors) was 150% worse in treatment: 5%, against 2% in the "
        "control. The limit is 50%.",
    ]
    halted = re.compile(f"^Halted automatically on {DATED}")
    lift = re.compile(rf"^ctr \+35% \(\+14% to \+59%\), from the data up to {DATED}$")
    expect(page.locator("#experiment-slow .story p:visible")).to_have_text([halted, *reasons, lift])
    expect(page.locator("#experiment-slow .good")).to_have_count(0)
    expect(page.locator("#experiment-few .story .note")).to_contain_text("ctr Too early,")
    visit("/experiments/slow")
    expect(page.locator("#verdict .reason")).to_have_text([halted, *reasons])
    expect(page.locator("#verdict")).to_contain_text("These were the figures at the halt.")


@pytest.mark.usefixtures("visit")
def test_what_the_overview_leaves_out_is_found_by_searching_and_paging(page):
    expect(page.locator("#layer-old tbody tr")).to_have_count(20)
    expect(page.locator("#older")).to_contain_text("40 experiments that ended earlier")
    page.get_by_role("searchbox").fill("PAST")
    page.keyboard.press("Enter")
    names = page.locator(".found h2")
    expect(names).to_have_count(50)
    first = names.all_inner_texts()
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#found")).to_contain_text("60 of 62 experiments · page 2 of 2")
    assert sorted(first + names.all_inner_texts()) == sorted(f"past-{n}" for n in range(PAST))
    page.locator("[name=owner]").select_option("owner-1")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#found")).to_contain_text("30 of 62 experiments")
    expect(page.get_by_role("searchbox")).to_have_value("PAST")
