"""A checkpoint shortens a restart, and never changes what is counted."""

import hashlib
import pickletools
import re
import shutil

import pytest

from evenhand_service.pipeline.consumer import checkpoints
from evenhand_service.pipeline.rollup import runs, serialization
from tests.service.pipeline.consumer.test_journal_feed import by_hand
from tests.service.pipeline.traffic import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    """With 2,000 records archived and checkpointed."""
    monkeypatch.setattr(checkpoints, "MIN_RECORDS", 300)
    monkeypatch.setattr(runs, "_DISK_EVENTS", 100)
    with Site(tmp_path) as site:
        site.journal(range(2000))
        assert restart(site, 2000) == 0
        yield site


def restart(site, exposures):
    """Runs a consumer until it has counted so many. Returns the records that it took from checkpoints."""
    resumed, resume = [], checkpoints.Partition.resume
    with pytest.MonkeyPatch.context() as patch, by_hand(site) as until:
        patch.setattr(
            checkpoints.Partition, "resume", lambda self, at: (resumed.append(at.position), resume(self, at))
        )
        began = [status.as_of_ms if status else 0 for status in site.statuses()]
        until(
            lambda: all(
                now and (now.as_of_ms or 0) > then for now, then in zip(site.statuses(), began, strict=True)
            )
        )
        assert (site.counted(), site.completeness().lost_events) == (exposures, 0)
    return sum(resumed)


def test_a_restart_goes_on_from_the_checkpoint_through_what_was_archived_since(site):
    site.journal(range(2000, 2400))
    assert restart(site, 2400) == 2000
    assert restart(site, 2400) == 2000


@pytest.mark.parametrize("kind", ["pickle", "run"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_checkpoint_with_one_flipped_bit_is_ignored(site, kind, share):
    for path in (site.directory / "saves").rglob(f"*.{kind}"):
        data = bytearray(path.read_bytes())
        data[round(share * len(data))] ^= 1
        path.write_bytes(data)
    assert restart(site, 2000) == 0


def test_the_layout_number_changes_with_the_classes_and_attributes_that_a_checkpoint_holds(site):
    """An upgrade keeps checkpoints of the same number. If this fails, raise it, and record the new digest."""
    names = set()
    for path in (site.directory / "saves").rglob("*.pickle"):
        texts = (value for _, value, _ in pickletools.genops(path.read_bytes()) if isinstance(value, str))
        names |= {text for text in texts if re.fullmatch(r"[A-Za-z_.]{1,15}|[a-z_.]*_[a-z_.]*", text)}
    digest = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:12]
    assert (serialization.LAYOUT, digest) == (3, "1c35c4df5a56")


def test_a_checkpoint_of_another_archive_is_ignored(site, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("other")) as other:
        other.journal(range(2400))
        restart(other, 2400)
        shutil.rmtree(other.directory / "saves")
        shutil.copytree(site.directory / "saves", other.directory / "saves")
        assert restart(other, 2400) == 0
