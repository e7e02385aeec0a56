"""The snapshot for callers decides as the whole version does, and tells them no more."""

import pytest
from pydantic import ValidationError

from evenhand.assign.engine import Snapshot
from evenhand.config.loading import load_file
from evenhand.versions import edits, public_snapshot, ramp_and_ship
from evenhand.versions.apply_file import apply_file

FIRST = """
holdout: {name: kept, traffic: 0.1, params: {model: old}, description: SECRET}
layers:
  ranking:
    defaults: {model: a}
    experiments:
      gone: {traffic: 0.1, arms: [{name: c}, {name: t, params: {model: SECRET}}]}
      merged: {kind: interleaving, traffic: 0.1, arms: [{name: c}, {name: t}]}
      again: {traffic: 0.3, arms: [{name: c}, {name: t}], overrides: {SECRET: t}}
"""
SECOND = """
exclude_units: [SECRET]
holdout: {name: kept, traffic: 0.1, params: {model: old}, description: SECRET}
layers:
  ranking:
    defaults: {model: a}
    experiments:
      again: {phase: 2, traffic: 0.3, arms: [{name: c}, {name: t}], targeting: {n: {gte: 50}}}
      bad: {traffic: 0.3, arms: [{name: c}, {name: t}], hypothesis: SECRET, description: SECRET}
"""


@pytest.fixture(scope="module")
def version():
    current = None
    for text in (FIRST, SECOND):
        current = apply_file(current, load_file(text), None, author="SECRET", now_ms=1).version
    current = ramp_and_ship.ramp(current, "again", 0.35, author="SECRET", now_ms=1)
    return edits.halt(current, "bad", author="SECRET", reason="SECRET", evidence=["SECRET"], now_ms=2)


def decisions(version):
    snapshot = Snapshot(version)
    return [snapshot.decide({"user": f"u{n}"}, {"n": n})[0] for n in range(200)]


def test_it_decides_alike_without_authors_prose_or_past_phases(version):
    body = public_snapshot.for_callers(version)
    shown = public_snapshot.read(body)
    assert b"SECRET" not in body
    assert [each.json for each in decisions(shown)] == [each.json for each in decisions(version)]
    assert len({each.reason for each in decisions(shown)}) == 5
    assert shown.interleavings == version.interleavings == {"merged": ("c", "t")}


def test_a_newer_servers_fields_are_ignored_but_not_its_targeting_rules(version):
    body = public_snapshot.for_callers(version)
    later = body.replace(b'"phase":', b'"new":1,"phase":').replace(b'"format":', b'"new":1,"format":')
    assert public_snapshot.read(later) == public_snapshot.read(body)
    with pytest.raises(ValidationError, match="regex"):
        public_snapshot.read(body.replace(b'"gte":50', b'"gte":50,"regex":"x"'))


def test_the_snapshot_stays_in_format_1_which_is_the_highest_that_released_clients_read(version):
    assert (version.format, public_snapshot.read(public_snapshot.for_callers(version)).format) == (3, 1)


def test_of_past_phases_only_the_arms_of_each_ended_interleaving_are_sent():
    def applied(current, experiments):
        config = load_file(f"layers: {{ranking: {{experiments: {{{experiments}}}}}}}").config
        return edits.apply(current, config, author="", now_ms=1)

    current, sizes = None, []
    for phase in range(100, 200):
        merged = "kind: interleaving, traffic: 0.1, arms: [{name: c}, {name: t, params: {model: SECRET}}]"
        plain = "traffic: 0.1, arms: [{name: c}, {name: t}]"
        current = applied(current, f"merged: {{phase: {phase}, {merged}}}, e{phase}: {{{plain}}}")
        sizes.append(len(public_snapshot.for_callers(applied(current, ""))))
    assert max(sizes) < 1.05 * min(sizes)
    body = public_snapshot.for_callers(applied(current, ""))
    assert b"SECRET" not in body
    shown = public_snapshot.read(body)
    assert (shown.interleavings, shown.phase("merged").status) == ({"merged": ("c", "t")}, "stopped")
    reused = public_snapshot.read(
        public_snapshot.for_callers(applied(current, f"merged: {{phase: 200, {plain}}}"))
    )
    assert (reused.interleavings, reused.phase("merged").phase) == ({"merged": ("c", "t")}, 200)
