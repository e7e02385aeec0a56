"""Private directories for what does not fit in memory."""

import secrets
from pathlib import Path

from evenhand_service.runtime.disk import Claim, remove_abandoned

_PREFIX = "evenhand-spill-"


def spill_directory(parent: Path) -> Claim:
    """Also deletes those that killed processes left behind."""
    remove_abandoned(parent, _PREFIX)
    claim = Claim.fresh(parent, _PREFIX + secrets.token_hex(8))
    claim.path.chmod(0o700)
    return claim
