"""Cycles are collected without waiting for allocations, and freed memory goes back to the kernel."""

import platform
import subprocess
import sys
from textwrap import dedent

import pytest

PRELUDE = """
import ctypes, gc, threading, weakref
import psutil
from evenhand_service.runtime import memory
from tests.support.waiting import eventually

class Cycle:
    def __init__(self):
        self.itself = self

def allocated_kb():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    sizes = mallinfo().sizes
    return (sizes[4] + sizes[7]) >> 10  # hblkhd and uordblks

def anonymous_mb():
    found = psutil.Process().memory_info()
    return (found.rss - found.shared) >> 20
"""
glibc_only = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It needs glibc's allocator.")


@pytest.fixture
def in_own_process(pytestconfig):
    """The settings under test are the whole process's."""

    def run(script):
        command = [sys.executable, "-c", PRELUDE + dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, timeout=120)
        assert done.returncode == 0, done.stderr

    return run


def test_a_cycle_is_collected_though_the_threshold_is_never_reached(in_own_process):
    in_own_process("""
        memory.COLLECT_S = 0.01
        memory.collect_by_time(threshold=10**9)
        gone = threading.Event()
        for _ in range(3):
            gone.clear()
            weakref.finalize(Cycle(), gone.set)
            if gone.wait(5):
                break
        assert gone.is_set()
    """)


def test_old_objects_are_walked_only_once_memory_has_grown(in_own_process):
    in_own_process("""
        import sys
        gc.disable()
        old = weakref.ref(cycle := Cycle())
        gc.collect()
        collector = memory.Collector()
        middling = weakref.ref(cycle := Cycle())
        collector.step()
        del cycle
        for _ in range(30):
            collector.step()
        assert old() and not middling()
        grown = [object() for _ in range(sys.getallocatedblocks() // 2)]
        for _ in range(11):
            collector.step()
        assert not old()
    """)


@glibc_only
def test_what_threads_have_freed_is_returned(in_own_process):
    in_own_process("""
        memory.share_one_arena()
        memory.keep_freed_memory(128 << 20)
        before = anonymous_mb()
        thread = threading.Thread(target=lambda: [b"x" * (1 << 20) for _ in range(40)])
        thread.start()
        thread.join()
        assert anonymous_mb() > before + 30
        memory.return_freed_memory()
        assert anonymous_mb() < before + 10
    """)


@glibc_only
def test_what_a_query_has_freed_is_returned_even_after_another_database_has_closed(in_own_process):
    in_own_process("""
        import duckdb
        from evenhand_service.history.duckdb_engine import return_freed_memory
        return_freed_memory()
        duckdb.connect().close()
        database = duckdb.connect(config={"threads": 1})
        before = anonymous_mb()
        database.execute("create temp table t as select range, range, range, range from range(2500000)")
        assert anonymous_mb() > before + 60
        database.execute("drop table t")
        return_freed_memory()
        eventually(lambda: anonymous_mb() < before + 30, timeout_s=60)
    """)


@glibc_only
@pytest.mark.parametrize("way", ["compare_rows", "query_history"])
def test_steady_queries_do_not_pile_up_memory_in_duckdb(in_own_process, tmp_path, way):
    in_own_process(f"""
        import pyarrow as pa
        from evenhand_service.history.answering import engines
        from evenhand_service.pipeline.archive import sql
        from evenhand_service.runtime.settings import Settings

        QUERY = "select row_number() over (partition by range % 999) from range(9999)"
        on_demand = engines.OnDemand(Settings(data_dir={str(tmp_path)!r}))

        def compare_rows():
            sql.run(QUERY)

        def query_history():
            with on_demand.engine() as engine:
                list(engine.batches(QUERY))

        def growth_kb(life_s):
            sql.DATABASE_LIFE_S = engines.DATABASE_LIFE_S = life_s
            {way}()
            before = allocated_kb()
            for _ in range(30):
                {way}()
            return allocated_kb() - before

        growth_kb(1e-6)
        renewed, kept = growth_kb(1e-6), (growth_kb(1e9), growth_kb(1e9))[1]
        assert renewed < 50 and kept > 200, (renewed, kept)
    """)


def test_arrow_shares_the_arena(in_own_process):
    in_own_process("""
        memory.share_one_arena()
        import pyarrow
        assert pyarrow.default_memory_pool().backend_name == "system"
    """)
