"""Posts each automatic halt, or removal of a bandit's arm, to `EVENHAND_WEBHOOK_URL`, at least once."""

from collections.abc import Callable
from functools import partial

from pydantic import SecretStr

from evenhand.versions.model import Version
from evenhand_service.results.lasting_notes import WEBHOOK_SENT
from evenhand_service.results.notifications.messages import Notification, halt_of, removal_of
from evenhand_service.results.notifications.posting import post
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import Store

_MAX_AGE_MS = 86_400_000
_FIELDS = ("event", "experiment", "phase", "arm", "time", "reason", "evidence")


class Webhook:
    """The halts to send are read from the config's history, so a restart loses none."""

    def __init__(self, url: SecretStr, secret: SecretStr | None, store: Store) -> None:
        self._url, self._secret, self._store = url, secret, store
        self._sent: set[str] = set()

    def catch_up(self, version: Version) -> None:
        since_ms = now_ms() - _MAX_AGE_MS
        for phase in version.phases:
            for arm, removed in phase.removed_arms.items():
                if removed.evidence and removed.time_ms > since_ms:
                    text = f"Evenhand removed arm {arm} from {phase.experiment}: {removed.reason}"
                    self._send_once(phase.label(arm), partial(removal_of, phase, arm), text)
            if phase.halt and phase.halt.evidence and (phase.ended_ms or 0) > since_ms:
                text = f"Evenhand halted {phase.experiment}: {phase.halt.reason}"
                self._send_once(phase.key, partial(halt_of, phase), text)

    def _send_once(self, key: str, notification: Callable[[], Notification], text: str) -> None:
        if key in self._sent:
            return
        if not self._store.note(WEBHOOK_SENT, key):
            halt = notification()
            body = {name: halt.body[name] for name in _FIELDS if name in halt.body} | {"text": text}
            post(self._url, self._secret, halt.model_copy(update={"body": body}))
        self._sent.add(key)
        self._store.put_note(WEBHOOK_SENT, key, b"1")
