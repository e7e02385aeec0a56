"""Finding the tokens, revocations and audit entries that a backup predates, for a restore."""

from pathlib import Path

from evenhand_service.history.backup_files import BackupFiles
from evenhand_service.people.replicated_set import copies_in
from evenhand_service.results.lasting_notes import PEOPLE_KINDS, LastingNotes, people_notes


def of_place(location: str, namespace: str) -> LastingNotes | None:
    """Those of a later backup or of a data directory. An archive alone has none."""
    if index := BackupFiles(location).index():
        return index.notes
    # An embedded server's archive is in its data directory, unless it was told otherwise.
    for data_dir in () if "://" in location else (Path(location), Path(location).absolute().parent):
        if (data_dir / "journal" / namespace).is_dir():
            found = {kind: people_notes(kind, copies_in(data_dir, kind, namespace)) for kind in PEOPLE_KINDS}
            return LastingNotes(notes=found)
    return None
