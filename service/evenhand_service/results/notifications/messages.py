"""The notifications that a config history and a phase's results give rise to. Pure functions."""

import hashlib
import html
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from pydantic import BaseModel, JsonValue

from evenhand.formatting import printable
from evenhand.versions.edits import PAUSED, RESUMED
from evenhand.versions.model import Phase, Version
from evenhand_analysis.formatting import instant
from evenhand_service.results import ramping
from evenhand_service.results.halt_wording import halt_reasons
from evenhand_service.results.overview import ResultDigest
from evenhand_service.results.ships import ship_in
from evenhand_service.runtime.subscribers import Kind
from evenhand_service.state.config_sync.version_chain import Revision

_RAMP = re.compile(r"(?:\w+ edited, )*traffic ([\d.]+)% → ([\d.]+)%")
_REMOVAL = re.compile(r"arm (\S+) removed")


class Notification(BaseModel, frozen=True):
    id: str
    """The same whichever process derives it, and whenever."""
    kind: Kind
    time_ms: int
    body: dict[str, JsonValue]

    def linked(self, public_url: str | None) -> "Notification":
        """With the address of its phase's page, if the dashboard's is known."""
        if not public_url:
            return self
        url = f"{public_url.rstrip('/')}/experiments/{self.body['experiment']}?phase={self.body['phase']}"
        return self.model_copy(
            update={"body": self.body | {"url": url, "text": f"{self.body['text']} {url}"}}
        )


def _notification(
    kind: Kind, phase: Phase, which: object, time_ms: int, text: str, **fields: JsonValue
) -> Notification:
    """`which` tells it from the phase's other notifications of this kind."""
    digest = hashlib.sha256(f"{kind}:{phase.key}:{phase.started_ms}:{which}".encode()).hexdigest()
    body: dict[str, JsonValue] = {
        "event": kind,
        # Slack reads &, < and > as links and mentions, and the rest of its markup unless `mrkdwn` is off.
        "text": html.escape(printable(text), quote=False),
        "mrkdwn": False,
        "experiment": phase.experiment,
        "phase": phase.phase,
        "layer": phase.layer,
        "owner": phase.definition.owner,
        "time": instant(time_ms).isoformat(),
    }
    return Notification(id=f"msg_{digest[:32]}", kind=kind, time_ms=time_ms, body=body | fields)


def halt_of(phase: Phase) -> Notification:
    assert phase.halt is not None and phase.ended_ms is not None
    author, reason, evidence = phase.halt.author, phase.halt.reason, phase.halt.evidence
    text = f"{'Evenhand' if evidence else author} halted {phase.experiment}: {' '.join(halt_reasons(phase))}"
    return _notification(
        "halt", phase, "", phase.ended_ms, text, author=author, reason=reason, evidence=evidence
    )


def removal_of(phase: Phase, arm: str) -> Notification:
    """It is a halt of one arm, so it goes to those who ask for halts."""
    removed = phase.removed_arms[arm]
    who = "Evenhand" if removed.evidence else removed.author
    text = f"{who} removed arm {arm} from {phase.experiment}, whose other arms keep running. {removed.reason}"
    fields = {"arm": arm, "author": removed.author, "reason": removed.reason, "evidence": removed.evidence}
    return _notification("halt", phase, arm, removed.time_ms, text.strip(), **fields)


def of_changes(version: Version, revisions: Iterable[Revision], after: int) -> list[Notification]:
    """What has happened to phases since version `after`, oldest first. `revisions` is newest first."""
    found = [each for phase in version.phases for each in _of_phase(phase, after)]
    for revision in takewhile(lambda each: each.version > after, revisions):
        if revision.version <= version.version and (shipped := ship_in(revision)):
            name, ship = shipped
            phases = (each for each in reversed(version.phases) if each.experiment == name)
            if phase := next((each for each in phases if each.changes[0].version < ship.version), None):
                text = f"{_who(ship.author)} shipped arm {ship.arm} of {name}."
                fields = {"author": ship.author, "arm": ship.arm}
                found.append(
                    (ship.version, _notification("ship", phase, ship.version, ship.time_ms, text, **fields))
                )
    return [notification for _, notification in sorted(found, key=lambda each: each[0])]


def _of_phase(phase: Phase, after: int) -> Iterator[tuple[int, Notification]]:
    for change in phase.changes:
        if change.version <= after:
            continue
        number, author, time_ms = change.version, change.author, change.time_ms
        if change is phase.changes[0]:
            text = f"{author} {change.summary.replace('started', f'started {phase.experiment}')} of traffic."
            yield number, _notification("start", phase, "", time_ms, text, author=author)
        elif ramp := _RAMP.match(change.summary):
            text = f"{_who(author)} ramped {phase.experiment} from {ramp[1]}% to {ramp[2]}% of traffic."
            before, now = (round(float(share) / 100, 8) for share in ramp.groups())
            yield (
                number,
                _notification(
                    "ramp", phase, number, time_ms, text, author=author, traffic_before=before, traffic=now
                ),
            )
        elif change.summary.startswith((PAUSED, RESUMED)):
            paused, reason = change.summary.startswith(PAUSED), change.summary.partition(": ")[2]
            text = f"{author} {'paused' if paused else 'resumed'} the ramp of {phase.experiment}. {reason}"
            fields: dict[str, JsonValue] = {"author": author, "paused": paused, "reason": reason}
            yield number, _notification("pause", phase, number, time_ms, text.strip(), **fields)
        elif phase.halt and change.summary.startswith("halted"):
            yield number, halt_of(phase)
        elif (removal := _REMOVAL.match(change.summary)) and removal[1] in phase.removed_arms:
            yield number, removal_of(phase, removal[1])


def _who(author: str) -> str:
    return "Evenhand" if author == ramping.AUTHOR else author


def of_results(phase: Phase, digest: ResultDigest, now_ms: int) -> Iterator[Notification]:
    """A verdict or a failed check has one id in a phase, so one that comes and goes is announced once."""
    for check, detail in (digest.failed_checks or {}).items():
        text = f"A health check of {phase.experiment} failed. {detail}"
        yield _notification("health", phase, check, now_ms, text, check=check, reason=detail)
    if digest.decision != "keep_running":
        arm = digest.lead.arm if digest.lead and digest.decision == "ship" else None
        text = f"The verdict on {phase.experiment} is {digest.headline}. {digest.reason}"
        yield _notification(
            "verdict",
            phase,
            (digest.decision, arm),
            now_ms,
            text,
            decision=digest.decision,
            arm=arm,
            reason=digest.reason,
        )
