"""Private directories for what does not fit in memory."""

import secrets
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.disk import Claim

_PREFIX = "evenhand-spill-"


def spill_directory(parent: Path) -> Claim:
    """Also deletes those that killed processes left behind."""
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if abandoned := Claim.attempt(path):
                abandoned.remove()
    claim = Claim.fresh(parent, _PREFIX + secrets.token_hex(8))
    claim.path.chmod(0o700)
    return claim
