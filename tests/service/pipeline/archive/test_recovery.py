"""The archive is the record: with it alone, the config's history and the results come back."""

import shutil
from contextlib import ExitStack, closing

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from tests.service.pipeline.traffic import Site
from tests.service.state.nodes import applying, halting, statuses
from tests.support.waiting import eventually


def test_a_consumer_restores_everything_from_the_archive_when_all_else_is_lost(tmp_path):
    with Site(tmp_path) as site, site.consumer() as consumer:
        site.journal(range(1000))
        site.expect(1000)
        site.config_sync.commit(halting("trial"))
        history = list(site.config_sync.history())
        eventually(lambda: Archive(site.settings).latest_version() == history[-1])
        assert consumer.stop() == 0
    ArchiveWriter(Archive(site.settings)).compact(force=True)
    shutil.rmtree(site.settings.data_dir)

    with closing(open_store(site.settings)) as site.store, site.consumer():
        site.config_sync = ConfigSync(site.settings, site.store)
        eventually(site.config_sync.refresh)
        eventually(lambda: list(site.config_sync.history()) == history)
        site.version = history[-1]
        # The phase has ended, so its results come from history and not from the rollup.
        eventually(lambda: sum(arm.exposures for arm in site.report().arms.values()) == 1000)
        site.settle()
        assert site.completeness().lost_events == 0


def test_a_config_applied_before_the_archive_is_read_does_not_revive_a_halted_phase(tmp_path):
    def config_sync(name):
        settings = Settings(data_dir=tmp_path / name, archive=str(tmp_path / "archive"))
        return ConfigSync(settings, stack.enter_context(closing(open_store(settings)))), Archive(settings)

    with ExitStack() as stack:
        (lost, archive), (fresh, _) = config_sync("lost"), config_sync("fresh")
        for edit in (applying(slow={}, fine={}), halting("slow")):
            lost.commit(edit)
        archive.write_versions(lost.history())
        fresh.commit(applying(slow={}, fine={}))
        archive.write_versions(fresh.history())
        fresh.recover(archive.history())
        assert statuses(fresh.current) == {"slow:1": "halted", "fine:1": "running"}
        assert list(fresh.history())[:2] == list(lost.history())
