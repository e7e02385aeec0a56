"""Posts each automatic halt to the webhook, at least once."""

import httpx

from evenhand.errors import Unavailable
from evenhand.versions.model import Phase, Version
from evenhand_analysis.formatting import instant
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import Store

_SENT = "webhook-sent"
_TIMEOUT_S = 5
_MAX_AGE_MS = 86_400_000


class Webhook:
    """The halts to send are read from the config's history, so a restart loses none."""

    def __init__(self, url: str, store: Store) -> None:
        self._url, self._store = url, store
        self._sent: set[str] = set()

    def catch_up(self, version: Version) -> None:
        for phase in version.phases:
            recent = phase.ended_ms is not None and phase.ended_ms > now_ms() - _MAX_AGE_MS
            if recent and phase.halt and phase.halt.evidence and phase.key not in self._sent:
                if not self._store.note(_SENT, phase.key):
                    self._post(phase)
                self._sent.add(phase.key)
                self._store.put_note(_SENT, phase.key, b"1")

    def _post(self, phase: Phase) -> None:
        assert phase.halt is not None and phase.ended_ms is not None
        body = {
            "event": "halt",
            "text": f"Evenhand halted {phase.experiment}: {phase.halt.reason}",
            "experiment": phase.experiment,
            "phase": phase.phase,
            "time": instant(phase.ended_ms).isoformat(),
            "reason": phase.halt.reason,
            "evidence": phase.halt.evidence,
        }
        try:
            response = httpx.post(self._url, json=body, timeout=_TIMEOUT_S)
        except httpx.HTTPError as error:
            raise Unavailable(type(error).__name__) from None
        if not response.is_success:
            raise Unavailable(f"it answered {response.status_code}")
