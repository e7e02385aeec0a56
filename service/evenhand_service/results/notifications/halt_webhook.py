"""Posts each automatic halt to `EVENHAND_WEBHOOK_URL`, at least once."""

from pydantic import SecretStr

from evenhand.durations import DAY_MS
from evenhand.versions.model import Version
from evenhand_service.results.lasting_notes import WEBHOOK_SENT
from evenhand_service.results.notifications.messages import halt_of
from evenhand_service.results.notifications.posting import post
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import Store

_MAX_AGE_MS = DAY_MS
_FIELDS = ("event", "text", "experiment", "phase", "time", "reason", "evidence")


class Webhook:
    """The halts to send are read from the config's history, so a restart loses none."""

    def __init__(self, url: SecretStr, secret: SecretStr | None, store: Store) -> None:
        self._url, self._secret, self._store = url, secret, store
        self._sent: set[str] = set()

    def catch_up(self, version: Version) -> None:
        for phase in version.phases:
            recent = phase.ended_ms is not None and phase.ended_ms > now_ms() - _MAX_AGE_MS
            if recent and phase.halt and phase.halt.evidence and phase.key not in self._sent:
                if not self._store.note(WEBHOOK_SENT, phase.key):
                    halt = halt_of(phase)
                    body = {name: halt.body[name] for name in _FIELDS}
                    body["text"] = f"Evenhand halted {phase.experiment}: {phase.halt.reason}"
                    post(self._url, self._secret, halt.model_copy(update={"body": body}))
                self._sent.add(phase.key)
                self._store.put_note(WEBHOOK_SENT, phase.key, b"1")
