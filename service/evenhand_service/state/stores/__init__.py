"""State shared between processes: config versions, partitions' summaries and small notes."""

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores.base import Head, Published, Store, StoreUnavailable

__all__ = ["Head", "Published", "Store", "StoreUnavailable", "open_store"]


def open_store(settings: Settings) -> Store:
    """Redis in a cluster, else SQLite. Neither is touched before the first call, so this cannot fail."""
    if settings.cluster:
        from evenhand_service.state.stores.redis import RedisStore

        return RedisStore(settings)
    from evenhand_service.state.stores.sqlite import SqliteStore

    return SqliteStore(settings.data_dir / "store.sqlite")
