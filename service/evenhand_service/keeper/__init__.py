"""Keeps a process's config current, and the store's history whole, whatever the store forgets."""

from evenhand_service.keeper.keeper import ConfigKeeper, UnknownVersion, VersionConflict

__all__ = ["ConfigKeeper", "UnknownVersion", "VersionConflict"]
