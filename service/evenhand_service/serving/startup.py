"""What an embedded server does before it serves: open its store, and apply its config file."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from evenhand.errors import InvalidConfig, InvalidInput
from evenhand.versions.apply_file import describe_drift
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import NO_CONFIG, ConfigSync
from evenhand_service.state.stores import StoreUnavailable, open_store

log = logging.getLogger(__name__)


def prepare_embedded(settings: Settings) -> None:
    with closing(open_store(settings)) as store:
        with suppress(StoreUnavailable):  # The refresh below reports it.
            store.check()
        config_sync = ConfigSync(settings, store)
        try:
            config_sync.refresh()
        except StoreUnavailable as error:
            raise InvalidInput(f"Cannot open the store in {str(settings.data_dir)!r}. {error}") from None
        if settings.config is not None:
            if config_sync.current is None:
                _recover_from_archive(settings, config_sync)
            _apply(settings.config, config_sync)
        if config_sync.current is None:
            log.warning(NO_CONFIG)


def _recover_from_archive(settings: Settings, config_sync: ConfigSync) -> None:
    """Runs before the config file is applied, so that halts and ships made outside the file survive."""
    if "://" not in settings.archive_location and not Path(settings.archive_location).exists():
        return
    # Imported late, so that an ordinary start keeps Arrow out of the supervisor's memory.
    from evenhand_service.pipeline.archive.files import Archive

    try:
        archive = Archive(settings)
        if latest := archive.latest_version():
            log.warning("Restoring the config from the archive, at version %d", latest.version)
            config_sync.recover(archive.history())
    except (OSError, ValueError) as error:
        log.warning("Cannot read the config history in the archive: %s", error)


def _apply(path: Path, config_sync: ConfigSync) -> None:
    """A bad file stops the server from starting only if there is no earlier config to serve."""
    try:
        version = config_sync.apply_file_if_changed(path)
    except OSError as error:
        message = f"Cannot read the config {str(error.filename or path)!r}: {error.strerror}."
    except InvalidConfig as error:
        message = f"The config {str(path)!r} was not applied:\n{error}"
    else:
        for sentence in describe_drift(version) if version else ():
            log.warning("A change made outside the config file stands: %s", sentence)
        return
    if config_sync.current is None:
        raise InvalidInput(message)
    log.error(
        "Serving the last config, version %d, and NOT the file. %s\n"
        "Fix the file, then restart or run `evenhand config apply`.",
        config_sync.current.version,
        message,
    )
