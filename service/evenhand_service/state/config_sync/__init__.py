"""Config sync: keeps a process's config current, and restores the history to an emptied or rewound store."""

from evenhand_service.state.config_sync.sync import ConfigSync

__all__ = ["ConfigSync"]
