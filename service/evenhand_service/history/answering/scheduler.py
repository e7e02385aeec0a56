"""Takes readers' requests from the store, and gives each query to the runner that suits its cost.

The quick runner computes newly defined metrics, and every request while the archive is small. The slow runner
computes other requests. What nobody has asked for pauses for both: first what a change of the config left
missing, such as the results of a phase that has just ended, and then the background's refreshes.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from evenhand.versions.model import Version
from evenhand_service.history.answering.arrivals import Arrivals
from evenhand_service.history.answering.background import Background
from evenhand_service.history.answering.engines import OnDemand
from evenhand_service.history.answering.heartbeats import Erased, Heartbeats
from evenhand_service.history.answering.listings import Listings
from evenhand_service.history.answering.recent_harm import RecentHarm
from evenhand_service.history.answering.refitting import Refitter
from evenhand_service.history.answering.reweighing import Reweigher
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.settled import Settled
from evenhand_service.history.answering.unsettled import Unsettled
from evenhand_service.history.answering.views import NotReady, Views
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.pipeline.archive.files import Archive, VanishedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.results.queries import Query
from evenhand_service.results.reports import Results
from evenhand_service.runtime.disk import remove_abandoned
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import PeriodicTask
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.history_status import REQUESTS, SMALL_RECORDS
from evenhand_service.state.history_unit_ids import UNIT_IDS, WANTED, read_unit_ids
from evenhand_service.state.stores import Store, StoreUnavailable

log = logging.getLogger(__name__)

POLL_S = 0.1
QUICK_METRICS = 4
"""In a large archive, the quick runner computes at most this many missing metrics of a phase."""
_RETRY_S = 10.0
_EVICT_S = 60.0

Job = Callable[[], None]


class _Queue:
    """Jobs by name. One that is asked for again keeps its place, and requested ones come first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[tuple[bool, str], Job] = {}

    def put(self, name: str, job: Job, *, requested: bool = True) -> None:
        with self._changed:
            self._jobs[requested, name] = job
            self._changed.notify()

    def take(self, wait_s: float) -> tuple[bool, str, Job] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, wait_s):
                return None
            first = max(self._jobs, key=lambda each: each[0])
            return *first, self._jobs.pop(first)


def _member_cache(settings: Settings) -> MemberCache | None:
    if not settings.engine:
        return MemberCache(settings.members_root)
    # No erasure would reach what an earlier process with DuckDB left.
    remove_abandoned(settings.members_root)
    return None


class Scheduler:
    def __init__(self, settings: Settings, store: Store, config_sync: ConfigSync, archive: Archive) -> None:
        self._store, self._config_sync = store, config_sync
        self._views = views = Views(archive, store)
        self._archive, self._members = archive, _member_cache(settings)
        self.heartbeats = heartbeats = Heartbeats(archive, store, views, self._discard_stale_members)
        self._stored = stored = StoredResults(archive)
        listings = Listings(store, Results(store, config_sync.partitions))
        self._unsettled = Unsettled(store, config_sync, heartbeats, stored, listings)
        self._settled = Settled(store, heartbeats, stored, listings, views)
        self._background = Background(
            store, views, heartbeats, stored, listings, self._unsettled, self._settled, self._attempt
        )
        # A process has only one Spark session. With DuckDB, a runner need not even wait for another's shard.
        shared = OnDemand(settings) if settings.engine else None

        def runner(*more_urgent: Runner, in_pairs: bool = False) -> Runner:
            erasing = self._is_erasing if more_urgent else lambda: False
            return Runner(
                shared or OnDemand(settings, in_pairs=in_pairs),
                more_urgent,
                self._members,
                erasing,
                heartbeats.reading,
                heartbeats.check,
            )

        self._quick = runner(in_pairs=True)
        self._slow = runner(self._quick, in_pairs=True)
        self._unasked, self._fitting = runner(self._slow, self._quick), runner(self._slow, self._quick)
        self._idle = runner(self._unasked, self._slow, self._quick)
        self._reweigher = Reweigher(store, config_sync, views, runner())
        self._recent_harm = RecentHarm(config_sync, views, runner())
        on_demand = shared or OnDemand(settings)
        self._arrivals = Arrivals(store, config_sync, views, heartbeats, on_demand, self._attempt)
        self._queues = {each: _Queue() for each in (self._quick, self._slow, self._unasked)}
        self._seen: tuple[Version | None, int] = (None, 0)
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)

    def tasks(self) -> Iterator[PeriodicTask]:
        yield PeriodicTask("Sending history's heartbeat", POLL_S, self.heartbeats.step)
        yield PeriodicTask("Taking requests for history", POLL_S, self._take_requests)
        yield PeriodicTask("Running quick queries", 0, partial(self._run_next, self._quick))
        yield PeriodicTask("Running slow queries", 0, partial(self._run_next, self._slow))
        yield PeriodicTask("Running unrequested queries", 0, partial(self._run_next, self._unasked))
        yield PeriodicTask("Refreshing answers", POLL_S, self._run_background)
        yield PeriodicTask("Listing the arriving events", POLL_S, self._arrivals.step)
        yield PeriodicTask("Evicting settled answers", _EVICT_S, self._settled.evict)
        refitter = Refitter(
            self._store,
            self._config_sync,
            self._archive,
            self._views,
            self.heartbeats,
            self._fitting,
            self._members,
        )
        yield PeriodicTask("Refitting the regressions", POLL_S, refitter.step)
        yield PeriodicTask("Moving the bandits' weights", POLL_S, self._reweigher.step)
        yield PeriodicTask("Judging the bandits' last hours", 1, self._recent_harm.step)
        yield PeriodicTask("Evicting tried metrics", _EVICT_S, self._unsettled.evict)
        yield PeriodicTask("Discarding stale members", 1, self._discard_stale_members)

    def _discard_stale_members(self) -> None:
        if self._members:
            self._members.follow(self._archive)

    def _take_requests(self) -> None:
        if (version := self._config_sync.current) is None or not self.heartbeats.last.time_ms:
            return
        for key, number in self._store.notes(REQUESTS).items():
            if int(number) > version.version:
                version = self._config_sync.refresh() or version
            self._store.drop_note(REQUESTS, key)
            self._queues[self._quick].put(key, partial(self._answer, key, self._quick))
        for unit_key, note in self._store.notes(WANTED).items():
            self._store.drop_note(WANTED, unit_key)
            self._wanted[key := note.decode()].add(unit_key)
            runner = self._quick if self._is_small() else self._slow
            self._queues[runner].put(f"{key}/ids", partial(self._name_units, key, runner))
        earlier, generation = self._seen
        if earlier is not version or generation != self.heartbeats.generation:
            self._seen = version, self.heartbeats.generation
            running = {phase.key for phase in version.running_phases}
            for key in running.union(phase.key for phase in (earlier.running_phases if earlier else ())):
                main = Query.named(version, key)
                for query in Query.standing(version, main.phase) if main else ():
                    job = partial(
                        self._answer, query.key, self._quick, requested=False, refresh=key not in running
                    )
                    self._queues[self._quick].put(query.key, job, requested=False)

    def _run_next(self, runner: Runner) -> None:
        if not (taken := self._queues[runner].take(wait_s=2 * POLL_S)):
            runner.rest()
            return
        requested, name, job = taken
        if not self._attempt(name, job) and name not in self.heartbeats.failing:
            self._queues[runner].put(name, job, requested=requested)

    def _run_background(self) -> None:
        if (version := self._config_sync.current) is not None and self.heartbeats.last.time_ms:
            with suppress(NotReady):
                self._background.step(version, self._idle)

    def _attempt(self, name: str, job: Job) -> bool:
        """A query that fails is rested for a while, so that it holds up neither other queries nor readers."""
        failing = self.heartbeats.failing
        if time.monotonic() < failing.get(name, 0):
            return False
        try:
            job()
        except (NotReady, StoreUnavailable):
            time.sleep(POLL_S)
        except (Erased, VanishedFile, DamagedFile):
            self._views.forget()
            time.sleep(POLL_S)
        except Exception as error:
            failing[name] = time.monotonic() + _RETRY_S
            log.warning("Computing %s from the archive failed, and will be tried again: %r", name, error)
        else:
            failing.pop(name, None)
            return True
        return False

    def _is_erasing(self) -> bool:
        return bool(self._archive.manifest().unfinished_erasures)

    def _is_small(self) -> bool:
        return self.heartbeats.last.records <= SMALL_RECORDS

    def _query(self, key: str) -> Query | None:
        version = self._config_sync.current
        return Query.named(version, key) if version else None

    def _answer(self, key: str, runner: Runner, *, requested: bool = True, refresh: bool = True) -> None:
        """Without `refresh`, only what is missing is computed."""
        if not (query := self._query(key)) or not query.needed:
            return
        may_be_slow = runner is not self._quick or self._is_small()
        if self._stored.has(query.phase):
            done = self._settled.serve(query, runner if may_be_slow else None)
        elif query.is_answered(answer := self._unsettled.read(query)) and not refresh:
            done = True
        elif may_be_slow:
            view = self._views.current() if refresh else self._views.recent()
            if query.by and not (answer or self._is_small()) and len(query.metrics) > 1:
                # All metrics take many times as long as those that a reader looks at first.
                first = [name for name in query.tried or [query.spec.primary] if name in query.metrics]
                self._unsettled.update(query, runner, view, refresh=False, only=first)
            self._unsettled.update(query, runner, view, refresh=refresh)
            done = True
        else:
            only_sums = query.topic == "tried" or not (query.single or query.lacks_main_part(answer))
            quick = only_sums and 0 < len(query.lacking(answer)) <= QUICK_METRICS
            if quick:
                self._unsettled.update(query, runner, self._views.recent(), refresh=False)
            done = quick and (query.single or not refresh)
        if not done:
            later = self._slow if requested else self._unasked
            job = partial(self._answer, key, later, requested=requested, refresh=refresh)
            self._queues[later].put(key, job, requested=requested)

    def _name_units(self, key: str, runner: Runner) -> None:
        wanted = self._wanted[key] - read_unit_ids(self._store, self.heartbeats.last.erasures).ids.keys()
        if wanted and (query := self._query(key)):
            snapshot = self._views.current().snapshot
            found = runner.look_up(snapshot, query, [int(each) for each in wanted])
            with self.heartbeats.writing(snapshot):
                known = read_unit_ids(self._store, len(snapshot.manifest.erasures))
                ids = known.adding({each: found.get(int(each)) for each in wanted})
                self._store.put_note(*UNIT_IDS, ids.model_dump_json().encode())
        self._wanted[key] -= wanted
