"""The loop that moves a bandit's weights, and what follows the removal of an arm, on a real store."""

from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_analysis.report.model import Harm
from evenhand_service.history.answering import reweighing
from evenhand_service.results.halting import commit_halt
from evenhand_service.results.notifications import halt_webhook, messages
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.bandit_weights import read_weights
from evenhand_service.state.config_sync.merge_histories import join
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store

CONFIG = """
layers:
  ranking:
    experiments:
      rankers:
        kind: bandit
        traffic: 1
        every: 2h
        guardrails: {latency_p95: 0.1}
        arms: [{name: a}, {name: b}, {name: c}]
"""


@pytest.fixture
def site(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with closing(open_store(settings)) as store:
        sync = ConfigSync(settings, store)
        sync.commit(lambda current: edits.apply(current, load_config(CONFIG), author="di", now_ms=now_ms()))
        yield SimpleNamespace(store=store, sync=sync)


def remove(version, arm):
    return edits.remove_arm(version, "rankers", arm, author="di", reason="", now_ms=now_ms())


def test_a_month_of_updates_keeps_its_pace_and_adds_no_version(site, monkeypatch):
    """The counts and the clocks are the test's. The wall clock runs backwards."""
    clock, published = SimpleNamespace(s=0), []
    monkeypatch.setattr(reweighing, "time", SimpleNamespace(monotonic=lambda: clock.s))
    monkeypatch.setattr(reweighing, "now_ms", lambda: 10**12 - clock.s)
    rates = {"a": 2, "b": 3, "c": 4}
    monkeypatch.setattr(
        reweighing.RewardCounts,
        "update",
        lambda *_: [((), 0, arm, 100 * len(published), rate * len(published)) for arm, rate in rates.items()],
    )
    views = SimpleNamespace(current=lambda: SimpleNamespace(snapshot=None, time_ms=0))
    runner = SimpleNamespace(running=lambda _: nullcontext((None, None)), rest=lambda: None)
    reweigher = reweighing.Reweigher(site.store, site.sync, views, runner)

    def step():
        reweigher.step()
        return read_weights(site.store).get("rankers:1")

    for hour in range(30 * 24):
        clock.s = 3600 * hour
        if (weights := step()) not in published[-1:]:
            published.append(weights)
    assert len(published) == 30 * 12 and published[-1].buckets == (333, 333, 9334)
    assert [each.time_ms for each in published] == sorted({each.time_ms for each in published})
    assert site.sync.refresh().version == 1

    site.sync.commit(lambda current: remove(current, "c"))
    assert step().buckets == (333, 9667, 0)
    site.sync.commit(lambda current: edits.halt(current, "rankers", author="di", reason="", now_ms=0))
    assert step() is None


def test_each_harmful_arm_is_removed_and_announced_once(site, monkeypatch):
    phase, posted = site.sync.current.phase("rankers"), []
    harms = [Harm(arm=arm, metric="latency_p95", reason=f"{arm} is slow.", statistics={}) for arm in "bc"]
    for _ in range(2):
        commit_halt(site.sync, phase, harms)
    version = site.sync.current
    assert (version.version, version.running_bandits[0].open_arms) == (3, ["a"])

    found = messages.of_changes(version, [], after=1)
    assert [(each.kind, each.body["arm"]) for each in found] == [("halt", "b"), ("halt", "c")]
    assert (
        found[0].body["text"]
        == "Evenhand removed arm b from rankers, whose other arms keep running. b is slow."
    )
    assert found[0].id != found[1].id
    monkeypatch.setattr(halt_webhook, "post", lambda _url, _secret, each: posted.append(each.body["arm"]))
    halt_webhook.Webhook(None, None, site.store).catch_up(version)
    assert posted == []  # Its receivers take every message for the end of an experiment.


def test_removals_survive_a_diverged_history_and_halt_it_if_they_leave_no_arm(site):
    kept = remove(site.sync.current, "a")
    lost = remove(site.sync.current, "b")
    assert join(kept, lost, [lost], now_ms=0).running_bandits[0].open_arms == ["c"]
    lost = remove(lost, "c")
    assert join(kept, lost, [lost], now_ms=0).phase("rankers").status == "halted"
