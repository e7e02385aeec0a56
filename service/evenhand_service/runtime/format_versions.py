"""Rejects stored data whose format version is newer than this Evenhand can read."""

from evenhand.errors import Unavailable


class NewerFormat(Unavailable):
    """Skipping such data would lose it, and guessing could miscount it."""


def require_format(what: str, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(
            f"{what} has format {found}, and this Evenhand reads up to format {known}. "
            "Upgrade Evenhand here; the data is left as it is."
        )
