"""The stage that kills processes in the middle of migration, compaction, import, erasure and trimming."""

import json
import logging
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from evenhand.durations import DAY_MS
from evenhand_service.pipeline.archive.horizon import history_horizon_ms
from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import Row
from tests.chaos import edits, past
from tests.chaos.audit import audit, none, some
from tests.chaos.fleet import PARTITIONS, PATIENCE_S, Fleet, patiently
from tests.chaos.process_control import down, repeatedly, send, suspended, wait_until_gone, with_its_consumer
from tests.chaos.traffic import Client, Traffic
from tests.chaos.tripwire import Moment
from tests.support.evenhand import ADMIN_TOKEN, EVENHAND
from tests.support.process import Process
from tests.support.traces import traces

log = logging.getLogger(__name__)

CHANGES = {
    "migration": {
        "create events/": PARTITIONS,
        "create manifests/": 1,
        "delete manifests/": 2,
        "delete events/partition=": PARTITIONS,
    },
    "compaction": {"create events/": 2, "create manifests/": 2, "delete manifests/": 2, "delete inbox/": 2},
    "import command": {"create imports/": PARTITIONS + 1},
    "import": {
        "create events/": 2 * PARTITIONS,
        "create manifests/": 2,
        "delete manifests/": 2,
        "delete imports/": PARTITIONS + 1,
    },
    "erasure": {"create erasures/": 2, "create events/": 4, "create manifests/": 3, "delete events/": 4},
    "trimming": {"create manifests/": 2, "delete manifests/": 2, "delete events/": PARTITIONS},
}
"""The kinds of change that each operation makes to the archive, in order, and how many it is sure to make."""
TRIPWIRE_NAMES = {"migration": "compaction", "import command": "staging"}
RECENT_DAYS = (1, 6, 12)
"""How long ago some events are dated. The running phases need these, so retention must spare them."""
FORMER_DAYS_AGO = 130
DOOMED = "erase-me-"


class Size(NamedTuple):
    rounds: int
    """Each operation is interrupted once in each."""
    rate: int
    legacy_events: int
    legacy_files: int
    """In each partition."""
    imported_events: int
    """In each import."""
    history_only: bool
    """No consumer or server is killed or frozen, since they take longer to come back."""


# A compaction takes 500 files, so this migration has two commits.
FULL = Size(4, rate=2_000, legacy_events=60_000, legacy_files=100, imported_events=10_000, history_only=False)
SHORT = Size(1, rate=300, legacy_events=2_000, legacy_files=4, imported_events=500, history_only=True)


def embedded(directory, seed, size=FULL):
    return Stage(Fleet(directory / "fleet", workers=1), seed, size).run()


def cluster(directory, seed, kafka, redis):
    servers = {"redis": redis.url, "kafka": kafka.bootstrap}
    return Stage(Fleet(directory / "fleet", workers=1, consumers=2, **servers), seed, FULL).run()


class Stage:
    def __init__(self, fleet, seed, size):
        self.fleet, self.size, self.rng = fleet.with_tripwire(), size, random.Random(seed)
        [self.node], self.outsider = fleet.nodes, fleet.outsider
        self.traffic = Traffic(fleet.nodes, seed, size.rate)
        self.client = Client(self.traffic, "operator", random.Random(seed))
        self.doomed = [[f"{DOOMED}{turn}-{letter}" for letter in "abc"] for turn in range(size.rounds)]
        self.old_days = [FORMER_DAYS_AGO - 8 - 8 * turn for turn in range(size.rounds)]
        """In each round, retention deletes one more of these."""
        self.moments = {operation: self._draw_moments(operation) for operation in CHANGES}
        self.attacks = {operation: self._draw_attacks() for operation in CHANGES}
        self.inside, self.used = Counter(), Counter()
        self._since_ms = now_ms() - (max(RECENT_DAYS) + 1) * DAY_MS
        self.imports = {}
        """By name, the numbers of recent events that the archive may show of it."""
        self.looks, self.partial_imports, self.traces, self.failed_commands = 0, [], [], []

    def run(self):
        fleet, started_ms = self.fleet, now_ms() - FORMER_DAYS_AGO * DAY_MS
        past.write_former_phase(fleet, started_ms)
        rows = [*past.former_visits(self.rng, started_ms, 200), *self._events("old", self.size.legacy_events)]
        past.write_legacy_archive(fleet.archive, rows, self.size.legacy_files)
        self.traffic.acknowledged.add(rows)
        self._arm("migration")
        with fleet:
            fleet.configure()
            with self.traffic, repeatedly(self._look_at_imports, 1):
                self._migrate()
                for turn in range(self.size.rounds):
                    self._compact()
                    self._import(turn)
                    self._erase(self.doomed[turn])
                    trimmed_before_ms = self._trim(turn)
                self._repeat_an_import()
            return self._rows(trimmed_before_ms)

    def _migrate(self):
        def under_way():
            return self.outsider.legacy_files() and self.outsider.names("events/date=*/*")

        self.traffic.wait_for(self.traffic.acknowledged.count + 1)
        for left in reversed(range(self.size.rounds)):
            self._interrupt("migration", under_way, again=bool(left))
        patiently(lambda: not self.outsider.legacy_files())

    def _compact(self):
        def under_way():
            return {*self.outsider.stray_files(), *self.outsider.spent_files()} - left_over

        left_over = {*self.outsider.stray_files(), *self.outsider.spent_files()}
        self._arm("compaction")
        with repeatedly(self.fleet.hasten_compaction, 0.3):
            self._interrupt("compaction", under_way)

    def _import(self, turn):
        """The first command is killed as it stages the rows, and in every other round it is not rerun."""

        def staging():
            return self.outsider.names("imports/*/.*.partial") != earlier_partials

        def under_way():
            folders = [name.rpartition("/")[0] for name in self.outsider.names("imports/*/staged.json")]
            return any(self.outsider.names(f"{folder}.json") for folder in folders)

        path, rows = self._write_import(f"import-{turn}")
        abandoned = self._write_import(f"abandoned-{turn}")[0] if turn % 2 else path
        earlier_partials = self.outsider.names("imports/*/.*.partial")
        self._arm("import command")
        with self._import_command(abandoned):
            stopped = self.fleet.tripwire.catch(PATIENCE_S)
            self.inside["import command"] += bool(stopped and staging())
            self._look_at_imports()

        self.imports[path.stem].add(whole := _recent(rows, self._since_ms))
        self._arm("import")
        with self._import_command(path) as command:
            # Once the rows are staged, the import needs no command.
            self._interrupt("import", under_way, also=command if turn % 2 else None)
            if not turn % 2:
                self._await(command)
            patiently(lambda: not self.outsider.names("imports/*/staged.json"))
        self.imports[path.stem] = {whole}
        self.traffic.acknowledged.add(rows)

    def _repeat_an_import(self):
        """It has rows of every erased unit and of every trimmed date, and must add nothing."""
        with self._import_command(self._import_path("import-0")) as command:
            self._await(command)

    def _erase(self, units):
        def under_way():
            done = {f"erasures/{erasure['id']}.json" for erasure in self.outsider.manifest()["erasures"]}
            return {name.removesuffix(".copy") for name in self.outsider.names("erasures/*")} - done

        def submit():
            response = self.node.admin.post(
                "/v1/erasures",
                json={"units": units},
                params={"wait": 0},
                headers={"Idempotency-Key": units[0], "Connection": "close"},
            )
            return response.raise_for_status().json()["done"]

        for kind, fields in (("exposure", {}), ("event", {"type": "purchase", "value": 500})):
            entries = [{"unit": unit, "time": now_ms()} | fields for unit in units]
            self.client.disconnect()
            assert self.client.attempt(kind, entries) is self.traffic.acknowledged
        self.client.disconnect()
        assert self.outsider.query(f"from compacted where unit = '{units[0]}' limit 1")
        self._arm("erasure")
        submit()
        self._interrupt("erasure", under_way)
        patiently(submit)
        self.traces += self._traces_of(units[0].removesuffix("a"))

    def _trim(self, turn):
        """Returns the time before which events must be gone. The last round asks for more than is allowed."""

        def under_way():
            # A manifest that still has its hidden name counts too.
            written = [json.loads((self.fleet.archive / n).read_bytes() or b"{}") for n in manifests()]
            before_ms = max(each["content"]["trimmed_before_ms"] for each in written if each)
            return before_ms >= due_ms and overdue()

        def manifests():
            return self.outsider.names("manifests/*")

        def overdue():
            first = f"events/date={datetime.fromtimestamp(due_ms / 1000, UTC).date()}"
            return [name for name in self.outsider.names("events/date=*/*.parquet") if name < first]

        def cutoff_ms():
            started_ms = min(phase.started_ms for phase in self.fleet.version().running_phases)
            needed_ms = history_horizon_ms(started_ms, None)
            return min(now_ms() - days * DAY_MS, needed_ms) // DAY_MS * DAY_MS

        days = 1 if turn == self.size.rounds - 1 else self.old_days[turn] - 2
        due_ms = cutoff_ms()
        patiently(lambda: self.outsider.names("results/former-*"))
        self._arm("trimming")
        patiently(lambda: edits.put(self.node, edits.read(self.node) | {"retention": f"{days}d"}).is_success)
        self._interrupt("trimming", under_way)
        patiently(lambda: not overdue())
        return due_ms

    def _draw_moments(self, operation):
        """Every kind of change comes up before any is repeated."""
        kinds = list(CHANGES[operation])
        drawn = [kind for _ in range(self.size.rounds) for kind in self.rng.sample(kinds, len(kinds))]
        # There is only one migration, so its kills must come in the order of its changes.
        drawn = sorted(drawn[: self.size.rounds], key=lambda k: kinds.index(k) * (operation == "migration"))
        name = TRIPWIRE_NAMES.get(operation, operation)
        return [Moment(name, kind, self.rng.randint(1, CHANGES[operation][kind])) for kind in drawn]

    def _draw_attacks(self):
        attacks = [self._kill_history_process]
        if not self.size.history_only:
            whole = [self._freeze_consumer] if self.fleet.consumers else [self._kill_server]
            attacks += [self._kill_consumer, *whole, *whole]
        return [each for _ in range(self.size.rounds) for each in self.rng.sample(attacks, len(attacks))]

    def _arm(self, operation):
        log.info("%s: before %s, number %d", operation, *self.moments[operation][0][1:])
        self.fleet.tripwire.arm(self.moments[operation].pop(0))

    def _interrupt(self, operation, under_way, *, again=False, also=None):
        """A fault counts only if the files show, while the process is stopped, that it is under way."""
        stopped, attack = self.fleet.tripwire.catch(PATIENCE_S), self.attacks[operation].pop()
        if again:
            self._arm(operation)
        if stopped:
            inside = bool(under_way())
            log.info("%s: %s%s", operation, attack.__name__, "" if inside else ", but not inside it")
            self.inside[operation] += inside
            self.used[attack.__name__] += 1
            self._look_at_imports()
            if also:
                also.kill()
            attack(stopped)

    def _kill_history_process(self, process):
        send(signal.SIGKILL, process)
        wait_until_gone(process)

    def _kill_consumer(self, process):
        family = with_its_consumer(process)
        send(signal.SIGKILL, *family)
        wait_until_gone(*family)
        for consumer in self.fleet.consumers:
            if not consumer.running:
                consumer.start()

    def _kill_server(self, _):
        with down(self.node, self.node.kill):
            pass

    def _freeze_consumer(self, process):
        """It wakes in the middle of the operation, after another process has taken that over."""
        epoch = self.outsider.epoch()
        with suspended(*with_its_consumer(process)):
            patiently(lambda: self.outsider.epoch() > epoch)
            time.sleep(self.rng.uniform(0, 4))

    def _stray_files(self):
        """Those that a reader of `*.parquet` would count. A killed writer's hidden files stay for an hour."""
        return [name for name in self.outsider.stray_files() if name.endswith(".parquet")]

    def _events(self, prefix, count):
        """Of any age, and of every unit that is ever erased."""
        periods = past.days([*RECENT_DAYS, *self.old_days])
        units = past.visitors(self.rng, count) + [unit for each in self.doomed for unit in each] * 30
        return list(past.events(self.rng, f"{prefix}-", units, periods))

    def _import_path(self, name):
        return self.fleet.directory.parent / "imports" / f"{name}.parquet"

    def _write_import(self, name):
        """Some events are dated within the running phases."""
        count, now = self.size.imported_events, now_ms()
        rows = self._events(name, count // 2)
        rows += past.events(self.rng, f"{name}-new-", past.visitors(self.rng, count // 2), [[now]])
        past.write_import(path := self._import_path(name), rows)
        self.imports[name] = {0}
        return path, rows

    def _import_command(self, path):
        environment = self.fleet.tripwire.environment | {"EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
        command = [EVENHAND, "import", path, "--url", self.node.url, "--data-dir", path.parent / "data"]
        return Process(command, path.with_suffix(".log"), env=environment)

    def _await(self, command):
        if command.wait(PATIENCE_S):
            self.failed_commands.append(command.log.splitlines()[-1])

    def _look_at_imports(self):
        """Counts the rows that neither retention nor an erasure may touch."""
        before = {name: set(counts) for name, counts in self.imports.copy().items()}
        counted = f"""select item, count(*) from compacted
                      where epoch_ms(time) >= {self._since_ms} and unit not like '{DOOMED}%' group by item"""
        found = dict(self.outsider.query(counted, self._since_ms)) if before else {}
        for name, allowed in before.items():
            self.looks += 1
            if found.get(name, 0) not in allowed | self.imports[name]:
                self.partial_imports.append(f"{found.get(name, 0):,} rows of {name}, not {sorted(allowed)}")

    def _traces_of(self, text):
        redis_url = self.fleet.settings.redis and self.fleet.settings.redis.get_secret_value()
        return traces(text, self.fleet.directory, redis_url=redis_url)

    def _rows(self, trimmed_before_ms):
        with suppress(AssertionError):
            patiently(lambda: not self._stray_files())
        strays, rounds = self._stray_files(), self.size.rounds
        erased = [unit for units in self.doomed for unit in units]
        found = audit(self.fleet, self.traffic, erased=erased, trimmed_before_ms=trimmed_before_ms)
        self._look_at_imports()
        attacks = "; ".join(f"{name.replace('_', ' ').strip()} {n}" for name, n in sorted(self.used.items()))
        return [
            *(some(f"Faults inside {operation}", self.inside[operation], rounds) for operation in CHANGES),
            Row("Faults by kind", attacks),
            Row("Events acknowledged, migrated or imported", f"{found.acknowledged:,}"),
            *found.lossless_rows(),
            none(f"Imports seen in part, in {self.looks:,} looks", self.partial_imports),
            none("Import commands that failed", self.failed_commands),
            none("Traces of erased units", self.traces + self._traces_of(DOOMED)),
            none("Files left outside the manifest", strays),
        ]


def _recent(rows, since_ms):
    """A row that comes twice is the same object."""
    return len({id(row) for row in rows if row["time"] >= since_ms and not row["unit"].startswith(DOOMED)})
