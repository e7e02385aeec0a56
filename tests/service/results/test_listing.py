"""How a ship and a halt read in the list of experiments."""

from evenhand.versions import edits
from evenhand.versions.ramp_and_ship import ship
from evenhand_service.results.halt_wording import halt_reasons
from evenhand_service.results.ships import unrecorded_ships
from tests.assignment.configs import apply, experiment, one_layer, rollback


def test_the_historys_notes_give_the_same_ships_as_the_phases_record():
    history = [apply(None, one_layer(a=experiment()))]
    for edit in (
        lambda now: ship(now, "a", "treatment", author="di", now_ms=2000),
        lambda now: rollback(now, history[0]),
        lambda now: rollback(now, history[1]),
        lambda now: apply(now, one_layer(a=experiment(phase=2))),
    ):
        history.append(edit(history[-1]))
    found = [unrecorded_ships(each, history[::-1]).get("a") for each in history]
    assert found == [each.shipped("a") for each in history]
    assert list(map(bool, found)) == [False, True, False, True, False]


def test_every_reason_for_a_halt_is_in_plain_words_with_units():
    def harm(metric, control, treatment, reason="As reported."):
        statistics = {"control": control, "treatment": treatment, "margin": 0.1}
        return {"metric": metric, "arm": "treatment", "reason": reason, "statistics": statistics}

    evidence = [harm("latency_p95", 72.49, 100.8), harm("ctr", 0.2, 0.1), harm("ctr", 0.2, 0.21)]
    evidence.append(harm("ctr", 0.2, 0.1, "ctr is 0.1, clearly beyond its margin of 10% with its outliers."))
    running = apply(None, one_layer(a=experiment()))
    halted = edits.halt(running, "a", author="guardrail", reason="x", evidence=evidence, now_ms=1)
    assert halt_reasons(halted.phase("a")) == [
        "The time that 95% of requests stay under (latency_p95) was 39.1% worse in treatment: "
        "100.8 ms, against 72.49 ms in the control. The limit is 10%.",
        "ctr was 50% worse in treatment: 0.1 click per exposure, against 0.2 click per exposure in the "
        "control. The limit is 10%.",
        "As reported.",
        "ctr was 50% worse in treatment with its outliers: 0.1 click per exposure, against 0.2 click per "
        "exposure in the control. The limit is 10%.",
    ]
