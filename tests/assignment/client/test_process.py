"""The client in a process of its own: what it imports, and how it forks and exits."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.service.api.harness import KEY

START = """
import os, sys, time, evenhand
url, key = sys.argv[1:]
client = evenhand.Client(url, key, local={local}, deadline_s=30, flush_interval_s=600, poll_interval_s=0.1)
assert client.wait_until_ready(30)
"""


def run(worker, code, *, local=True):
    script = START.format(local=local) + dedent(code)
    command = [sys.executable, "-c", script, f"http://127.0.0.1:{worker.port}", KEY]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_client_loads_none_of_the_servers_dependencies_and_flushes_at_exit(worker):
    code = """
        client.assign("u1")
        client.track("click", "u1", value=1)
        print(*{name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names)
    """
    loaded = {name for name in run(worker, code).split() if not name.startswith("_")}
    with_pydantic = {"pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection"}
    assert loaded - with_pydantic - {"sitecustomize"} == {"evenhand", "mmh3", "orjson"}
    assert [record["type"] for record in worker.new_records()] == ["exposure", "click"]


FORKS = {
    "os": "if not os.fork(): child(); sys.exit()\nassert os.wait()[1] == 0",
    "multiprocessing": "import multiprocessing\n"
    "process = multiprocessing.get_context('fork').Process(target=child)\n"
    "process.start(); process.join(); assert process.exitcode == 0",
}


@pytest.mark.parametrize(("fork", "local"), [("os", False), ("os", True), ("multiprocessing", True)])
def test_a_forked_child_sends_its_own_events_and_not_its_parents(worker, fork, local):
    code = """
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        def child():
            assert client.stats.queued == 0 and not client.assign("child").fallback
            time.sleep(0.3)
            while (client.stats.config_age_s or 0) > 0.25:  # only its own polling brings this down
                time.sleep(0.01)
        client.assign("before")
    """
    run(worker, f"{dedent(code)}\n{FORKS[fork]}\nclient.assign('after')", local=local)
    records = worker.new_records()
    assert sorted(record["unit"] for record in records) == ["after", "before", "child"]
    assert len({record["id"] for record in records}) == 3


def test_a_fork_that_python_is_not_told_of_is_noticed_at_the_next_call(worker, connect, monkeypatch):
    client = connect(local=True)
    client.assign("parent")
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        parents = client._latest
        assert not client.assign("child").fallback
        client.close(30)
    parents.close(0)
    assert next(record["unit"] for record in worker.new_records()) == "child"
