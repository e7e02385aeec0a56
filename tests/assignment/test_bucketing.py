import json
import math
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand import bucketing
from evenhand.assign.engine import Snapshot
from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand.versions.public_snapshot import for_callers
from tests.assignment import reference
from tests.assignment.configs import apply, decide, decisions, experiment, one_layer

VECTORS = json.loads((Path(__file__).parents[2] / "docs/bucketing-vectors.json").read_text())
SEQUENTIAL = [str(number) for number in range(100_000)]


def assert_share(count, total, share):
    assert abs(count - total * share) < 4 * math.sqrt(total * share * (1 - share))


def test_the_reference_gives_murmurs_well_known_values():
    assert reference.murmur3(b"hello") == 0x248BFA47
    assert reference.murmur3(b"The quick brown fox jumps over the lazy dog") == 0x2E4FF723


def test_hashes_match_the_frozen_vectors_with_the_top_bit_set_or_not():
    assert {case["murmur3"] >> 31 for case in VECTORS["hashes"]} == {0, 1}
    for case in VECTORS["hashes"]:
        data = case["text"].encode()
        assert bucketing.murmur(data) == reference.murmur3(data) == case["murmur3"]
        assert bucketing.bucket(case["text"]) == case["bucket"]


@given(st.text())
def test_any_text_has_the_bucket_that_the_reference_gives(text):
    assert bucketing.bucket(text) == reference.bucket(text)


def test_arms_match_the_frozen_vectors_on_both_sides_of_each_boundary():
    for case in VECTORS["arms"]:
        name, phase, unit, weights = (case[key] for key in ("experiment", "phase", "unit", "weights"))
        arms = [{"name": str(index), "weight": weight} for index, weight in enumerate(weights)]
        version = apply(None, one_layer(**{name: experiment(1, arms=arms, phase=phase)}))
        assert (
            int(decide(version, unit).arm) == reference.arm_index(name, phase, unit, weights) == case["index"]
        )


def test_decisions_match_the_frozen_vectors():
    version = edits.apply(None, load_config(json.dumps(VECTORS["config"])), author="", now_ms=0)
    snapshot, served = Snapshot(version), json.loads(for_callers(version))
    for name, layer in VECTORS["config"]["layers"].items():
        ranges = {key: each["buckets"] for key, each in layer["experiments"].items()}
        assert served["allocations"][name]["held"] == ranges
    for case in VECTORS["decisions"]:
        (got,) = snapshot.decide(case["units"], {}, [case["layer"]])
        for answer in (got.as_reply(), reference.decide(served, case["layer"], case)):
            assert all(answer[key] == case[key] for key in ("reason", "experiment", "arm")), case


def test_layers_with_like_names_are_independent_on_sequential_ids():
    layers = {name: {"experiments": {name: experiment(0.1)}} for name in ("exp-1", "exp-2")}
    version = apply(None, {"layers": layers})
    first, second = (decisions(version, name, SEQUENTIAL) for name in layers)
    both = Counter((first[u].arm, second[u].arm) for u in SEQUENTIAL if first[u].arm and second[u].arm)
    assert_share(both.total(), len(SEQUENTIAL), 0.01)
    assert len(both) == 4
    for count in both.values():
        assert_share(count, both.total(), 0.25)


def test_the_enrolled_follow_the_weights_at_low_traffic():
    weights = {"a": 34, "b": 33, "c": 33}
    arms = [{"name": name, "weight": weight} for name, weight in weights.items()]
    version = apply(None, one_layer(e=experiment(0.1, arms=arms)))
    counts = Counter(each.arm for each in decisions(version, units=SEQUENTIAL).values() if each.arm)
    assert_share(counts.total(), len(SEQUENTIAL), 0.1)
    for name, weight in weights.items():
        assert_share(counts[name], counts.total(), weight / 100)


def test_a_new_phase_draws_arms_independently_of_the_last():
    first = apply(None, one_layer(e=experiment(1)))
    before, after = decisions(first), decisions(apply(first, one_layer(e=experiment(1, phase=2))))
    assert_share(sum(before[unit].arm == after[unit].arm for unit in before), len(before), 0.5)


def test_the_holdout_is_independent_of_a_layer_with_its_name():
    config = one_layer(e=experiment(0.1)) | {"holdout": {"name": "ranking", "traffic": 0.1}}
    reasons = Counter(each.reason for each in decisions(apply(None, config), units=SEQUENTIAL).values())
    assert_share(reasons["holdout"], len(SEQUENTIAL), 0.1)
    assert_share(reasons["assigned"], len(SEQUENTIAL), 0.09)


def test_every_share_of_four_decimals_is_that_many_buckets():
    assert [bucketing.bucket_count(count / 10_000) for count in range(10_001)] == list(range(10_001))


def test_a_lone_surrogate_is_never_hashed():
    with pytest.raises(UnicodeEncodeError):
        decide(apply(None, one_layer(e=experiment())), "\ud800")
