"""What an embedded server does before it serves: open its store, and apply its config file."""

import logging
from contextlib import closing

from evenhand.problems import ConfigError
from evenhand_service.api.live import NO_CONFIG
from evenhand_service.keeper import ConfigKeeper
from evenhand_service.settings import Settings, SettingsError
from evenhand_service.stores import StoreUnavailable, open_store

log = logging.getLogger(__name__)


def prepare_embedded(settings: Settings) -> None:
    with closing(open_store(settings)) as store:
        keeper = ConfigKeeper(settings, store)
        try:
            keeper.refresh()
        except StoreUnavailable as error:
            raise SettingsError(f"Cannot open the store in {str(settings.data_dir)!r}. {error}") from None
        if (path := settings.config) is not None:
            try:
                keeper.apply_file_if_changed(path)
            except OSError as error:
                raise SettingsError(f"Cannot read the config {str(path)!r}: {error.strerror}.") from None
            except ConfigError as error:
                raise SettingsError(f"The config {str(path)!r} was not applied:\n{error}") from None
        if keeper.current is None:
            log.warning(NO_CONFIG)
