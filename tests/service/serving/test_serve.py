"""`evenhand serve` as real processes."""

import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.chaos.process_control import suspended
from tests.service.api.harness import CONFIG, KEY, bearer, problem, raw_request, read_reply, scrape
from tests.support.children import children
from tests.support.evenhand import EVENHAND, Server
from tests.support.process import free_port
from tests.support.redis import RedisServer
from tests.support.waiting import eventually

FRESH_CONNECTION = {"Connection": "close"}


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "experiments.yaml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("node") / "data", workers=2, api_key=KEY) as server:
        server.apply(CONFIG)
        eventually(lambda: [each["config_version"] for each in workers_of(server)] == [1, 1])
        yield server


def workers_of(server):
    return server.admin.get("/v1/status").json()["workers"]


def assign(server, unit, **options):
    return server.client.post("/v1/assign", json={"unit": unit}, **options).raise_for_status().json()


def exposures(server):
    arms = server.admin.get("/v1/experiments/two-tower/results").raise_for_status().json()["arms"]
    return sum(arm["exposures"] for arm in arms.values())


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def startup_error(*arguments):
    done = subprocess.run(
        [EVENHAND, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=60
    )
    assert done.returncode != 0 and "Traceback" not in done.stderr, done.stderr
    return " ".join(done.stderr.split())


def through_each_worker(server):
    """Yields once for each worker, while the other is suspended."""
    for other in children(server, "worker"):
        server.client.get("/healthz", headers=FRESH_CONNECTION)
        other.suspend()
        try:
            yield
        finally:
            other.resume()


def test_any_worker_reports_the_counts_of_all_and_a_dead_one_is_replaced_with_its_counts_kept(node):
    def counted():
        samples = scrape(node.client)
        return samples["evenhand_assignments_total",], samples["evenhand_process_restarts_total", "worker"]

    before, _ = counted()
    for number, _ in enumerate(through_each_worker(node), 1):
        for unit in range(10):
            assign(node, unit)
        assert counted() == (before + 10 * number, 0)

    node.client.get("/healthz", headers=FRESH_CONNECTION)
    node.admin.get("/healthz", headers=FRESH_CONNECTION)
    dead = children(node, "worker")
    for worker in dead:
        worker.kill()
    eventually(lambda: all(map(gone, dead)))
    assign(node, "while none is up")
    eventually(lambda: counted() == (before + 21, 2) and len(children(node, "worker")) == 2)
    eventually(lambda: exposures(node) == before + 21)


def test_a_starting_worker_never_makes_the_shared_listener_block(tmp_path):
    """Its sibling would then wait in `accept`, and answer none of the connections that it has."""
    with Server(tmp_path / "data", workers=2) as server:
        for _ in through_each_worker(server):
            server.client.get("/healthz", headers=FRESH_CONNECTION).raise_for_status()
        [listener] = psutil.Process(server.pid).net_connections()
        description = Path(f"/proc/{server.pid}/fdinfo/{listener.fd}")
        dead, other = children(server, "worker")
        dead.kill()
        eventually(lambda: gone(dead))
        with suspended(other), ThreadPoolExecutor() as pool:
            answer = pool.submit(server.client.get, "/healthz", headers=FRESH_CONNECTION)
            while not answer.done():
                assert int(re.search(r"flags:\s+(\d+)", description.read_text())[1], 8) & os.O_NONBLOCK
        answer.result().raise_for_status()


def test_a_dead_consumer_is_replaced_and_results_go_on(node):
    (consumer,) = children(node, "consumer")
    consumer.kill()
    assign(node, "u1")
    assigned = scrape(node.client)["evenhand_assignments_total",]
    eventually(lambda: exposures(node) == assigned)
    assert scrape(node.client)["evenhand_process_restarts_total", "consumer"] == 1


def test_per_arm_gauges_need_the_admin_token_where_there_is_a_key(node):
    eventually(lambda: "two-tower" in node.admin.get("/metrics").text)
    assert "two-tower" not in node.client.get("/metrics").text
    assert "two-tower" in node.admin.get("/v1/experiments").text


def test_a_halt_reaches_every_worker(node):
    version = node.admin.post("/v1/experiments/grid/halt").json()["version"]
    eventually(lambda: [each["config_version"] for each in workers_of(node)] == [version, version])
    for _ in through_each_worker(node):
        assert assign(node, "u1")["config_version"] == version


def test_workers_never_load_pyarrow(node):
    exposures(node)
    for worker in children(node, "worker"):
        assert not any("pyarrow" in region.path for region in worker.memory_maps())


def test_a_data_directory_or_port_in_use_is_refused(node, tmp_path):
    assert "in use by another server" in startup_error("--data-dir", node.data_dir, "--port", free_port())
    assert "--port" in startup_error("--data-dir", tmp_path, "--port", node.port)


def test_the_locustfile_runs_without_a_failure(node, pytestconfig):
    before = scrape(node.client)["evenhand_assignments_total",]
    command = [sys.executable, "-m", "locust", "-f", pytestconfig.rootpath / "loadtest/locustfile.py"]
    command += ["--host", node.url, "--headless", "--users", "2", "--run-time", "1s", "--only-summary"]
    done = subprocess.run(
        command, env=os.environ | {"EVENHAND_API_KEY": KEY}, capture_output=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert scrape(node.client)["evenhand_assignments_total",] > before


def test_a_start_that_cannot_work_says_why(tmp_path, config):
    options = ("--data-dir", tmp_path / "data", "--port", free_port())
    # The port is taken, so that nothing is exposed even if the check fails.
    with socket.create_server(("127.0.0.1", options[-1])):
        assert "EVENHAND_API_KEY and EVENHAND_ADMIN_TOKEN" in startup_error(*options, "--host", "0.0.0.0")
    assert "missing.yaml" in startup_error(*options, "--config", tmp_path / "missing.yaml")
    assert "--data-dir" in startup_error("--data-dir", config)
    config.write_text(CONFIG.replace("traffic: 1", "traffic: 2", 1))
    assert "line 10" in startup_error(*options, "--config", config)


def test_no_child_outlives_a_killed_server_and_a_restart_counts_all_that_was_acknowledged(tmp_path, config):
    with Server(tmp_path / "data", config=config, admin_token=None) as server:
        token_path = server.data_dir / "admin-token"
        token = token_path.read_text()
        assert stat.S_IMODE(token_path.stat().st_mode) == 0o600
        server.admin.headers.update(bearer(token))
        server.admin.post("/v1/experiments/grid/halt").raise_for_status()
        for unit in range(30):
            assign(server, unit)

        eventually(lambda: children(server, "consumer"))
        orphans = psutil.Process(server.pid).children()
        assert len(orphans) == 2
        os.kill(server.pid, signal.SIGKILL)
        again = Server(server.data_dir, config=config, admin_token=None, port=server.port)
        again.client.base_url = server.url
        with again.start(wait=False):
            eventually(lambda: all(map(gone, orphans)))
            again.wait_until_ready()
            eventually(lambda: exposures(server) == 30)
            assert assign(server, "u1")["config_version"] == 2
            assert token not in again.log


@pytest.mark.parametrize("serving", [False, True])
def test_a_corrupt_store_is_set_aside_and_the_config_and_results_come_back(tmp_path, serving):
    with Server(tmp_path / "data") as server:
        server.apply(CONFIG)
        server.admin.post("/v1/experiments/grid/halt").raise_for_status()
        for unit in range(30):
            assign(server, unit)
        eventually(lambda: exposures(server) == 30)
        if not serving:
            server.stop()
        with ExitStack() as stack:
            paths = [server.data_dir / "store.sqlite", *server.data_dir.glob("store.sqlite-wal")]
            descriptors = [stack.enter_context(path.open("r+b")).fileno() for path in paths]

            def damaged_until_noticed():
                """Once may not do, since a process may write the pages again from its cache."""
                for descriptor in descriptors:
                    os.pwrite(descriptor, b"\xff" * os.fstat(descriptor).st_size, 0)
                if not server.running:
                    server.start()
                return "store.sqlite.corrupt" in server.log

            eventually(damaged_until_noticed, interval_s=0.5)
        assert (server.data_dir / "store.sqlite.corrupt").exists()
        assert server.admin.post("/v1/experiments/two-tower/halt").json()["version"] == 3
        assert len(server.admin.get("/v1/config/history").json()["versions"]) == 3
        eventually(lambda: exposures(server) == 30)
        assert "Traceback" not in server.log


def test_a_worker_that_can_never_start_stops_the_server(tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise ImportError('a broken installation')")
    server = Server(tmp_path / "data")
    server.env["PYTHONPATH"] = str(tmp_path)
    with server.start(wait=False):
        assert server.wait() == 1
        assert "a broken installation" in server.log and "could not start" in server.log


def test_a_workers_memory_stays_flat_over_a_million_distinct_units(tmp_path, config):
    def resident_mb_after(batches):
        for start in batches:
            requests = b",".join(b'{"unit":"user-%d"}' % (5000 * start + n) for n in range(5000))
            server.client.post("/v1/assign/batch", content=b'{"requests":[%b]}' % requests).raise_for_status()
        return worker.memory_info().rss / 1e6

    with Server(tmp_path / "data", config=config) as server:
        (worker,), (consumer,) = children(server, "worker"), eventually(lambda: children(server, "consumer"))
        # The supervisor too, or it would replace the consumer.
        psutil.Process(server.pid).suspend()
        consumer.suspend()
        warm_mb = resident_mb_after(range(20))
        assert resident_mb_after(range(20, 200)) < min(warm_mb + 10, 150)
    shutil.rmtree(server.data_dir)


def test_a_drain_is_bounded_even_if_a_client_never_finishes(tmp_path, config):
    with Server(tmp_path / "data", config=config, drain_s=1) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as sock, sock.makefile("rb") as stream:
            request = raw_request("/v1/assign", b'{"unit": "u1"}')
            sock.sendall(request + request[:-1])
            assert read_reply(stream).status == 200
            started = psutil.Process(server.pid).children()
            assert server.stop() == 0
            assert stream.read() == b""  # Had it waited for the client, this would be a 408.
        assert all(map(gone, started)) and "Traceback" not in server.log


def test_a_node_starts_and_serves_its_last_config_with_redis_and_kafka_down(tmp_path):
    with RedisServer(tmp_path / "redis") as redis, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        kafka = f"127.0.0.1:{deaf.getsockname()[1]}"
        with Server(tmp_path / "data", redis=redis.url, kafka=kafka, drain_s=1) as server:
            server.apply(CONFIG)
            redis.kill()
            server.restart()
            assert server.client.get("/readyz").is_success and children(server, "consumer") == []
            assert assign(server, "u1")["layers"]["ranking"]["reason"] == "assigned"
            exposure = {"type": "exposure", "unit": "u1", "experiment": "two-tower", "arm": "control"}
            for phase, status in ((1, 202), (2, 503)):
                reply = server.client.post("/v1/events", json={"events": [exposure | {"phase": phase}]})
                assert reply.status_code == status

            assert problem(server.admin.post("/v1/experiments/grid/halt"), 503)["code"] == "store_unavailable"
            assert server.admin.get("/v1/config").json()["version"] == 1
            assert server.admin.get("/v1/status").json()["store_error"]
            assert scrape(server.client)["evenhand_journal_backlog_bytes", "0"] > 0
            assert server.stop() == 0


def test_a_node_ships_its_journal_and_counts_it(tmp_path, cluster):
    with Server(tmp_path / "data", **cluster) as server:
        server.apply(CONFIG)
        for unit in range(5):
            assign(server, unit)
        eventually(lambda: scrape(server.client)["evenhand_records_shipped_total",] == 5)
