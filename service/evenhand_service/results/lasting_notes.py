"""The store's notes that cannot be recomputed from the archive, and so belong in a backup."""

from pydantic import BaseModel, Field

from evenhand_service.people import audit
from evenhand_service.results.reports import MONITOR_STATE
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import erasures, loss_log
from evenhand_service.state.config_sync.local_cache import LocalCache
from evenhand_service.state.stores import Store

WEBHOOK_SENT = "webhook-sent"
APPLIED_FILE = ("config-file", "digest")
"""Without it, a restored `serve --config` would apply its unchanged file over one that was applied later."""
_KINDS = (MONITOR_STATE, loss_log.NOTE_KIND, WEBHOOK_SENT, erasures.REQUESTS, erasures.PROGRESS, audit.KIND)
"""Tokens and sessions are left out, since a restore would revive those that were revoked after the backup."""


class LastingNotes(BaseModel, frozen=True):
    notes: dict[str, dict[str, str]] = Field(description="By kind and key.")

    def restore(self, store: Store) -> None:
        """A store that has outlived its archive keeps its own notes, which are later."""
        for kind, notes in self.notes.items():
            for key in notes.keys() - store.note_keys(kind):
                store.put_note(kind, key, notes[key].encode())

    @property
    def erasure_requests(self) -> list[erasures.ErasureRequest]:
        """Those that were not done yet."""
        return list(map(erasures.ErasureRequest.model_validate_json, self.notes[erasures.REQUESTS].values()))


def read_lasting_notes(settings: Settings, store: Store) -> LastingNotes:
    notes = {kind: {key: value.decode() for key, value in store.notes(kind).items()} for kind in _KINDS}
    # A backlog is reported afresh while it lasts. Restored, it would hold results back for an hour.
    notes[loss_log.NOTE_KIND] = {
        key: entry.model_dump_json()
        for key, entry in loss_log.read_missing(store).items()
        if entry.kind != "backlog"
    }
    cache = LocalCache(settings.data_dir / "versions" / "embedded")
    if not settings.cluster and (digest := cache.applied_file() or store.note(*APPLIED_FILE)):
        notes[APPLIED_FILE[0]] = {APPLIED_FILE[1]: digest.decode()}
    return LastingNotes(notes=notes)
