"""The store's notes that cannot be recomputed from the archive, and so belong in a backup."""

from collections.abc import Iterable, Mapping
from itertools import product

from pydantic import BaseModel, Field

from evenhand_service.people import audit, credentials
from evenhand_service.people.replicated_set import merge_into
from evenhand_service.results.reports import MONITOR_STATE
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import erasures, loss_log
from evenhand_service.state.config_sync.local_cache import LocalCache
from evenhand_service.state.config_sync.sync_and_restore import APPLIED_FILE
from evenhand_service.state.stores import Store

WEBHOOK_SENT = "webhook-sent"
_KINDS = (MONITOR_STATE, loss_log.NOTE_KIND, WEBHOOK_SENT, erasures.REQUESTS, erasures.PROGRESS)
PEOPLE_KINDS = (credentials.KIND, audit.KIND)
"""Their notes never change, so any two copies can be merged."""


class LastingNotes(BaseModel, frozen=True):
    notes: dict[str, dict[str, str]] = Field(description="By kind and key.")

    def restore(self, store: Store) -> None:
        """A store that has outlived its archive keeps its own notes, which are later."""
        for kind, notes in self.notes.items():
            absent = {key: notes[key].encode() for key in notes.keys() - store.note_keys(kind)}
            if kind in PEOPLE_KINDS:
                merge_into(store, kind, absent)
            else:
                for key, note in absent.items():
                    store.put_note(kind, key, note)

    def with_people_of(self, later: Iterable["LastingNotes"]) -> "LastingNotes":
        """Adds their tokens, revocations and audit entries."""
        notes = dict(self.notes)
        for other, kind in product(later, PEOPLE_KINDS):
            notes[kind] = other.notes.get(kind, {}) | notes.get(kind, {})
        return LastingNotes(notes=notes)

    @property
    def valid_tokens(self) -> list[str]:
        return credentials.valid_names(self.notes.get(credentials.KIND, {}))

    @property
    def erasure_requests(self) -> list[erasures.ErasureRequest]:
        """Those that were not done yet."""
        return list(map(erasures.ErasureRequest.model_validate_json, self.notes[erasures.REQUESTS].values()))


def people_notes(kind: str, records: Mapping[str, bytes]) -> dict[str, str]:
    """A damaged record is kept too, since a revocation is read from its key alone."""
    return {
        key: each.decode(errors="replace") for key, each in records.items() if credentials.is_lasting(key)
    }


def read_lasting_notes(settings: Settings, store: Store) -> LastingNotes:
    notes = {kind: {key: value.decode() for key, value in store.notes(kind).items()} for kind in _KINDS}
    notes |= {kind: people_notes(kind, store.notes(kind)) for kind in PEOPLE_KINDS}
    # A backlog is reported afresh while it lasts. Restored, it would hold results back for an hour.
    notes[loss_log.NOTE_KIND] = {
        key: entry.model_dump_json()
        for key, entry in loss_log.read_missing(store).items()
        if entry.kind != "backlog"
    }
    cache = LocalCache(settings.data_dir / "versions" / "embedded")
    # Without this, a restored `serve --config` would apply its unchanged file over a later version.
    if not settings.cluster and (digest := cache.applied_file() or store.note(*APPLIED_FILE)):
        notes[APPLIED_FILE[0]] = {APPLIED_FILE[1]: digest.decode()}
    return LastingNotes(notes=notes)
