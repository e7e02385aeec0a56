"""The archive is the record: with it alone, the config's history and the results come back."""

import shutil
from contextlib import ExitStack, closing

from evenhand_service.archive.files import Archive
from evenhand_service.keeper import ConfigKeeper
from evenhand_service.settings import Settings
from evenhand_service.stores import open_store
from tests.pipeline.traffic import Site
from tests.stores.nodes import applying, halting, statuses
from tests.support.waiting import eventually


def test_a_consumer_restores_everything_from_the_archive_when_all_else_is_lost(tmp_path):
    with Site(tmp_path) as site, site.consumer() as consumer:
        site.journal(range(1000))
        site.expect(1000)
        site.keeper.commit(halting("trial"))
        history = list(site.keeper.history())
        eventually(lambda: Archive(site.settings).latest_version() == history[-1])
        assert consumer.stop() == 0
    shutil.rmtree(site.settings.data_dir)

    with closing(open_store(site.settings)) as site.store, site.consumer():
        site.keeper = ConfigKeeper(site.settings, site.store)
        eventually(site.keeper.refresh)
        eventually(lambda: list(site.keeper.history()) == history)
        site.expect(1000)


def test_a_config_applied_before_the_archive_is_read_does_not_revive_a_halted_phase(tmp_path):
    def keeper(name):
        settings = Settings(data_dir=tmp_path / name, archive=str(tmp_path / "archive"))
        return ConfigKeeper(settings, stack.enter_context(closing(open_store(settings)))), Archive(settings)

    with ExitStack() as stack:
        (lost, archive), (fresh, _) = keeper("lost"), keeper("fresh")
        for edit in (applying(slow={}, fine={}), halting("slow")):
            lost.commit(edit)
        archive.keep_versions(lost.history())
        fresh.commit(applying(slow={}, fine={}))
        archive.keep_versions(fresh.history())
        fresh.recover(archive.history())
        assert statuses(fresh.current) == {"slow:1": "halted", "fine:1": "running"}
        assert list(fresh.history())[:2] == list(lost.history())
