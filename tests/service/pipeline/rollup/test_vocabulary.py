"""What a partition keeps of the names that clients invent."""

import pickle

from evenhand_service.pipeline.rollup.vocabulary import LISTED_TYPES
from tests.service.pipeline.rollup.test_rollup import CONFIG, Run, event


def test_a_flood_of_unit_types_keeps_no_more_names_and_a_layer_can_still_take_one_up(tmp_path):
    run = Run(tmp_path / "rollup")
    run.send(*(event("click", 1, unit_type=f"kind-{n}") for n in range(1000)))
    assert pickle.dumps(run.rollup).count(b"kind-") <= LISTED_TYPES

    ranking = CONFIG["layers"]["ranking"]
    late = {"unit_type": "kind-999", "experiments": {"test": ranking["experiments"]["test"] | {"phase": 2}}}
    run.configure(CONFIG | {"layers": {"ranking": late}}, second=2)
    run.send(event("exposure", 3, unit_type="kind-999", arms=["test:2:a"]))
    run.send(event("click", 4, unit_type="kind-999"), event("click", 4, unit_type="kind-998"))
    assert (run.arm(phase=2).events["click"].count, run.summary(phase=2).events) == (1, 1)
