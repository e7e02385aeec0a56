"""What a version remembers of an experiment: its owner, tags, conclusion and ship."""

from evenhand.config.loading import load_file
from evenhand.config.model import Config
from evenhand.config.yaml_writer import to_yaml
from evenhand.versions.plan import plan
from evenhand.versions.public_snapshot import for_callers
from evenhand.versions.ramp_and_ship import ship
from tests.assignment.configs import apply, experiment, halt, members, one_layer, rollback

ARMS = [{"name": "control"}, {"name": "treatment", "params": {"size": 2}}]
NOTES = {"owner": "secret-owner", "tags": ["secret-tag"], "conclusion": "secret-conclusion"}


def config(**fields):
    return one_layer({"size": 1}, a=experiment(arms=ARMS, **fields))


def test_annotating_moves_nobody_and_stays_out_of_the_callers_snapshot():
    first, annotated = apply(None, config()), config(**NOTES)
    annotated["layers"]["ranking"]["owners"] = ["secret-team"]
    second = apply(first, annotated)
    assert members(second, "a") == members(first, "a")
    assert plan(first, second).settings == ['The owners of layer ranking go from [] to ["secret-team"].']
    assert b"secret" not in for_callers(ship(second, "a", "treatment", author="secret-person", now_ms=5))


def test_a_conclusion_written_as_or_after_it_ends_outlives_the_experiments_deletion():
    running = apply(None, config())
    for before in (running, halt(running, "a"), apply(running, config(status="stopped"))):
        deleted = apply(apply(before, config(status="stopped", **NOTES)), one_layer({"size": 1}))
        kept = deleted.phase("a").definition
        assert (kept.owner, list(kept.tags), kept.conclusion) == tuple(NOTES.values())


def test_a_ship_is_recorded_once_and_follows_rollbacks():
    running = apply(None, config())
    stopped = apply(running, config(status="stopped"))
    for before in (running, halt(running, "a"), stopped):
        for arm in ("treatment", "control"):
            shipped = ship(before, "a", arm, author="di", now_ms=2500)
            expected = {"arm": arm, "author": "di", "time_ms": 2500, "version": before.version + 1}
            assert shipped.shipped("a").model_dump() == expected
            assert ship(shipped, "a", arm, author="ed", now_ms=2600) is shipped
            assert before.shipped("a") is None
    shipped = ship(running, "a", "treatment", author="di", now_ms=2500)
    undone = rollback(shipped, running)
    assert undone.shipped("a") is None
    assert rollback(undone, shipped).shipped("a") == shipped.shipped("a")
    assert apply(shipped, config(phase=2)).shipped("a") is None


def test_yaml_text_loads_as_the_same_config():
    texts = ["1e3", "0o7", "007", "no", "null", "", " a", "a: b", "# c", "x\ny\n", "😀", "<<", "2027-01-02"]
    defaults = {"texts": texts, "numbers": [1, 1.0, 1e-9, 1e22, True, None]} | dict.fromkeys(texts[:5], 1)
    original = Config.model_validate(one_layer(defaults, a=experiment(**NOTES)))
    loaded = load_file(to_yaml(original, 7))
    assert (loaded.config.model_dump_json(), loaded.version) == (original.model_dump_json(), 7)
    assert to_yaml(Config()) == "layers: {}\n"
