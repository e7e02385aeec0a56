"""Python imports this at start. It stops a process at the change to the archive that a `Tripwire` names.

The product runs unchanged, and only its timing is affected.
"""

import functools
import json
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

operations = [None]
"""Those under way, the innermost last. One thread runs them all."""
seen, lock = Counter(), threading.Lock()


def reach(change):
    armed = Path(os.environ["CHAOS_TRIPWIRE"], "armed")
    with lock, suppress(FileNotFoundError):
        arming, operation, wanted, nth = json.loads(armed.read_bytes())
        if operation == operations[-1] and change.startswith(wanted):
            seen[arming] += 1
            if seen[arming] == nth:
                armed.rename(armed.with_name(f"tripped-{os.getpid()}"))
                signal.raise_signal(signal.SIGSTOP)


def name_operation(owner, function, operation):
    original = getattr(owner, function)

    @functools.wraps(original)
    def named(*arguments, **options):
        operations.append(operation)
        try:
            return original(*arguments, **options)
        finally:
            operations.pop()

    setattr(owner, function, named)


def watch_changes():
    """A file that is written has a hidden name until it is whole, so every change is a rename or a delete."""
    from evenhand_service.pipeline.archive.storage import Storage

    root, delete = os.environ["CHAOS_ARCHIVE"] + "/", Storage.delete
    Storage.delete = lambda self, name: reach(f"delete {name}") or delete(self, name)
    sys.addaudithook(
        lambda event, paths: (
            event == "os.rename"
            and str(paths[1]).startswith(root)
            and reach(f"create {str(paths[1]).removeprefix(root)}")
        )
    )


if "evenhand_service.history.process" in sys.orig_argv:
    from evenhand_service.history import imports
    from evenhand_service.pipeline.archive.erasing import Eraser
    from evenhand_service.pipeline.archive.writer import ArchiveWriter

    name_operation(ArchiveWriter, "_step", "compaction")
    name_operation(ArchiveWriter, "trim", "trimming")
    name_operation(Eraser, "run", "erasure")
    name_operation(imports, "apply", "import")
    watch_changes()
elif "import" in sys.orig_argv:
    operations.append("staging")
    watch_changes()
