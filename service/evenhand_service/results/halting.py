"""Commits an automatic halt, or the removal of a bandit's arm, as a config version.

`evenhand_analysis.report.halting` decides on it.
"""

import logging
from collections.abc import Callable
from functools import partial

from evenhand.versions import edits
from evenhand.versions.model import Phase, Version
from evenhand_analysis.report.model import Harm
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync

log = logging.getLogger(__name__)


def can_halt(phase: Phase) -> bool:
    return phase.status == "running" and bool(phase.definition.guardrails)


def commit_halt(config_sync: ConfigSync, phase: Phase, harms: list[Harm]) -> None:
    """A bandit loses only the harmful arms, each in a version of its own."""
    if not phase.draws_per_request:
        _commit(config_sync, phase, harms, edits.halt, f"Halting {phase.experiment}")
        return
    for arm in dict.fromkeys(harm.arm for harm in harms):
        own, action = [harm for harm in harms if harm.arm == arm], f"Removing {arm} from {phase.experiment}"
        _commit(config_sync, phase, own, partial(edits.remove_arm, arm=arm), action)


def _commit(
    config_sync: ConfigSync, phase: Phase, harms: list[Harm], halt: Callable[..., Version], action: str
) -> None:
    reason, tested = " ".join(harm.reason for harm in harms), phase.definition

    def edit(current: Version | None) -> Version:
        assert current is not None
        latest = (found := current.phase(phase.experiment)) and found.definition
        # Someone may just have loosened a guardrail. The next look tests the new one.
        if not latest or (latest.guardrails, latest.warmup_ms) != (tested.guardrails, tested.warmup_ms):
            return current
        return halt(
            current,
            phase.experiment,
            phase=phase.phase,
            author="guardrail",
            reason=reason,
            evidence=[harm.model_dump(mode="json") for harm in harms],
            now_ms=now_ms(),
        )

    log.warning("%s: %s", action, reason)
    config_sync.commit(edit)
