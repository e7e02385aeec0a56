"""Joining two diverged histories, over many pairs of them."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.assign.engine import Snapshot
from evenhand.errors import InvalidConfig, NotFound
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync import merge_histories
from evenhand_service.state.config_sync.version_chain import ChainedVersion
from tests.service.state.nodes import applying, halting, statuses

UNEVEN = [{"name": "control", "weight": 3}, {"name": "treatment"}]
names = st.sampled_from("xy")
fields = st.fixed_dictionaries(
    {},
    optional={
        "phase": st.integers(1, 3),
        "traffic": st.sampled_from([0.3, 0.5]),
        "arms": st.just(UNEVEN),
    },
)
edits = st.lists(st.dictionaries(names, fields, min_size=1) | names, max_size=4)


def after(version, steps):
    for step in steps:
        with suppress(InvalidConfig, NotFound):
            version = (halting(step) if isinstance(step, str) else applying(**step))(version)
    return version


def enrolled(version):
    snapshot = Snapshot(version)
    decisions = {unit: snapshot.decide({"user": unit}, {}, None)[0] for unit in map(str, range(150))}
    return {(unit, f"{d.experiment}:{d.phase}", d.arm) for unit, d in decisions.items() if d.arm}


@settings(max_examples=150)
@given(edits, edits, edits)
def test_a_join_revives_no_phase_drops_none_and_moves_no_unit(shared, one, other):
    base = after(applying(x={})(None), shared)
    kept, lost = after(base, one), after(base, other)
    joined = merge_histories.join(kept, lost, [lost], now_ms=now_ms())
    running = {phase.key for phase in joined.phases if phase.status == "running"}
    assert statuses(joined).keys() == statuses(kept).keys() | statuses(lost).keys()
    for side in (kept, lost):
        assert all(statuses(side).get(key, "running") == "running" for key in running)
        assert {each for each in enrolled(side) if each[1] in running} <= enrolled(joined)
    for phase in joined.phases:
        assert joined.phase(phase.experiment).phase >= phase.phase
        assert joined.metrics_of(phase)
        assert phase.key in running or phase.ended_ms >= phase.started_ms
    assert {key for _, key, _ in enrolled(joined)} <= running
    assert statuses(applying(x={"phase": 9}, y={"phase": 9})(joined))["y:9"] == "running"


def test_the_same_file_applied_on_both_sides_keeps_running():
    kept, lost = applying("ann", x={})(None), applying("cyd", x={})(None)
    assert statuses(merge_histories.join(kept, lost, [lost], now_ms=now_ms())) == {"x:1": "running"}


def test_a_unit_overridden_on_either_side_stays_out_of_the_analysis():
    base = applying(x={})(None)
    kept, lost = (applying(x={"overrides": {unit: "treatment"}})(base) for unit in ("a", "b"))
    assert merge_histories.join(kept, lost, [lost], now_ms=now_ms()).phase("x").overridden == ("a", "b")


def test_every_node_keeps_the_same_history():
    version = applying(x={})(None)
    one, other = (ChainedVersion.after(None, version.model_copy(update={"author": name})) for name in "ab")
    assert merge_histories.rank(one, other) == merge_histories.rank(other, one)
