"""A server whose phases began, and perhaps ended, as long ago as a test likes."""

import json
from contextlib import closing, contextmanager

from evenhand.config.loading import load_config
from evenhand.protocol.records import body, unit_hash
from evenhand.versions import edits
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.history_status import read_heartbeat
from evenhand_service.state.stores import open_store
from tests.support.evenhand import Server
from tests.support.waiting import eventually

DAY_MS = 86_400_000
ARMS = ("control", "treatment")


def config(*, metrics=None, names=("trial",), extra=None, **trial):
    trial = {"traffic": 1, "arms": [{"name": arm} for arm in ARMS], "min_duration": "0s"} | trial
    layers = {name: {"experiments": {name: trial}} for name in names}
    metrics = {"revenue": {"sum": "purchase"}} | (metrics or {})
    return json.dumps({"dimensions": ["country"], "metrics": metrics, "layers": layers} | (extra or {}))


def visits(time_ms, units=200):
    """Each control unit spends 1, and each treated unit spends 3. Every other one of them is in DE."""
    for number in range(units):
        for arm, value in zip(ARMS, (1.0, 3.0), strict=True):
            unit, country = f"{arm}-{number}", ("DE", "US")[number % 2]
            yield (
                "exposure",
                unit,
                time_ms,
                {"arms": [f"trial:1:{arm}"], "dimensions": [f"country={country}"]},
            )
            yield "purchase", unit, time_ms + 1, {"value": value}


class Site:
    def __init__(self, directory):
        self.settings = Settings(data_dir=directory / "data", partitions=2)
        self.settings.data_dir.mkdir()
        self.server = Server(self.settings.data_dir, partitions=2)
        self.store, self.archive = open_store(self.settings), Archive(self.settings)
        self.config_sync = ConfigSync(self.settings, self.store)

    def apply(self, text, time_ms=None):
        loaded = load_config(text)
        self.config_sync.commit(
            lambda now: edits.apply(now, loaded, author="test", now_ms=time_ms or now_ms())
        )

    def log(self, records):
        """Through a journal, which takes events of any age."""
        records = list(records)
        with closing(Journal(self.settings)) as journal:
            bodies = [body(kind, "user", unit, time_ms, rest) for kind, unit, time_ms, rest in records]
            journal.append([unit_hash(unit) for _, unit, _, _ in records], bodies)

    def ran(self, days_ago, **options):
        """`trial` ran for a day, and ended this many days ago. Returns a time within it."""
        started_ms = now_ms() - round((days_ago + 1) * DAY_MS)
        self.apply(config(**options), started_ms)
        self.apply(config(status="stopped", **options), started_ms + DAY_MS)
        self.log(visits(started_ms + 1000))
        return started_ms + 2000

    def start(self):
        started_ms = now_ms()
        self.server.start()
        eventually(lambda: (beat := read_heartbeat(self.store)).time_ms > started_ms and not beat.stalled)

    @contextmanager
    def stopped(self):
        assert self.server.stop() == 0
        yield
        self.start()

    def report(self, name="trial", **query):
        return (
            self.server.admin.get(f"/v1/experiments/{name}/results", params=query).raise_for_status().json()
        )

    def values(self, metric, /, **query):
        return tuple(self.report(**query)["metrics"][metric]["values"].values())

    def listed(self):
        listings = self.server.admin.get("/v1/experiments").json()["experiments"]
        return {each["experiment"]: each["results"] for each in listings}

    def stored_files(self):
        return sorted(self.settings.data_dir.glob("archive/*/results/*.json.gz"))
