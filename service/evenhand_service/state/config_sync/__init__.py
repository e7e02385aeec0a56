"""Keeps a process's config current, and the store's history whole, whatever the store forgets."""

from evenhand_service.state.config_sync.sync import ConfigSync

__all__ = ["ConfigSync"]
