"""The engine keeps within its memory, cleans up after itself, and takes text as text."""

import subprocess
import sys

import pytest

from evenhand.errors import InvalidInput
from evenhand_service.history import duckdb_engine
from evenhand_service.history.engine import open_engine
from evenhand_service.history.summaries import summarize
from evenhand_service.runtime.settings import Settings
from tests.service.history.archives import AWKWARD, awkward_phase, by_dimension

HOLDER = """
import sys
from evenhand_service.history.engine import open_engine
from evenhand_service.runtime.settings import Settings
with open_engine(Settings(data_dir=sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_quotes_and_patterns_in_names_and_paths_are_only_text(tmp_path, engine):
    snapshot, spec = awkward_phase(tmp_path)
    whole = summarize(engine, snapshot, spec, spec.deciding, 0, whole=True)
    assert [(arm.units, arm.count(AWKWARD)) for arm in whole.triggered.arms.values()] == [(1, 2)]
    broken_down = by_dimension(engine, snapshot, spec, spec.deciding, 0, AWKWARD)
    assert list(broken_down.breakdowns[AWKWARD].values) == [AWKWARD]


def test_a_table_beyond_the_memory_limit_spills_to_a_directory_that_is_then_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(duckdb_engine, "MEMORY_LIMIT", "40MB")
    monkeypatch.setattr(duckdb_engine, "MAX_THREADS", 1)
    with open_engine(Settings(data_dir=tmp_path)) as engine:
        engine.store("large", "select hash(range) as a, hash(range + 1) as b from range(4000000)")
        assert any(path.is_file() for path in tmp_path.rglob("*"))
    assert not list(tmp_path.glob("scratch/*"))


def test_a_killed_processs_spill_directory_is_deleted_and_a_running_ones_is_not(tmp_path):
    command = [sys.executable, "-c", HOLDER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        [held] = tmp_path.glob("scratch/*")
        with open_engine(Settings(data_dir=tmp_path)):
            assert held.is_dir()
        holder.kill()
    with open_engine(Settings(data_dir=tmp_path)):
        assert not held.exists()


def test_spilling_to_a_shared_directory_leaves_other_programs_files_alone(tmp_path):
    (other := tmp_path / "other").mkdir()
    with open_engine(Settings(data_dir=tmp_path / "data"), tmp_path):
        assert other.is_dir()


def test_no_extension_is_downloaded(engine):
    query = "select name, value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert {row["value"] for batch in engine.batches(query) for row in batch.to_pylist()} == {"false"}


@pytest.mark.parametrize("lacking", ["the extra", "Java"])
def test_spark_without_its_extra_or_java_says_what_to_install(tmp_path, monkeypatch, lacking):
    if lacking == "Java":
        monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    else:
        monkeypatch.delitem(sys.modules, "evenhand_service.history.spark_engine", raising=False)
        monkeypatch.setitem(sys.modules, "sqlglot", None)
    advice = "needs Java 17" if lacking == "Java" else r"pip install 'evenhand\[spark\]'"
    with pytest.raises(InvalidInput, match=advice), open_engine(Settings(data_dir=tmp_path, engine="local")):
        pass
    assert not list(tmp_path.glob("scratch/*"))


def test_a_query_that_is_abandoned_keeps_its_own_error_and_leaves_the_engine_usable(tmp_path):
    snapshot, _ = awkward_phase(tmp_path)
    [shard] = snapshot.shards()
    with open_engine(Settings(data_dir=tmp_path)) as engine:
        batches = engine.batches("select * from range(10000000)")
        with pytest.raises(LookupError), engine.reading(shard):
            next(batches)
            raise LookupError
        with engine.reading(shard):
            assert engine.store("one", "select 1") == 1
