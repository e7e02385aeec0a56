"""The task that keeps the live tier's predictions and caps current, within a share of the time."""

import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from evenhand.errors import Unavailable
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.history.answering.heartbeats import Erased, Heartbeats
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.views import View, Views
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.predicting import predict
from evenhand_service.pipeline.archive import predictions
from evenhand_service.pipeline.archive.files import Archive, VanishedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.results.live_summaries import add_up, read_published
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.fits import (
    FITS,
    FITS_CHANGED,
    FITS_WANTED,
    MIN_MEMBERS,
    Fit,
    Published,
    fitted_measures,
    read_fits,
)
from evenhand_service.state.history_status import SMALL_RECORDS
from evenhand_service.state.partition_status import statuses
from evenhand_service.state.stores import Store, StoreUnavailable

URGENT_SHARE, ROUTINE_SHARE = 0.5, 0.1
"""Of the time: for a fit that is missing, wrong or awaited, and for one that only lacks the newest events."""
_BURST_S = 1.0
_QUIET_S = 1.0
_GROWTH = 1.05
_OLDEST_S = {True: 15.0, False: 3600.0}
"""Of a fit that lacks events, or whose windows go on closing: in a small archive, and in a large one."""
_LIST_S = 5.0
_RETRY_S = 10.0


class _Basis(NamedTuple):
    """What a phase's latest fit was made from. It is fitted again at once if `rules` change."""

    rules: tuple[object, ...]
    positions: tuple[int, ...]
    time_s: float


class Refitter:
    """One thread calls `step`. Its runner pauses for people's queries."""

    def __init__(
        self,
        store: Store,
        config_sync: ConfigSync,
        archive: Archive,
        views: Views,
        heartbeats: Heartbeats,
        runner: Runner,
        members: MemberCache | None,
    ) -> None:
        self._store, self._config_sync, self._storage = store, config_sync, archive.storage
        self._views, self._heartbeats, self._runner, self._members = views, heartbeats, runner, members
        self._version: Version | None = None
        self._running: dict[str, tuple[Phase, PhaseSpec, dict[str, Measure]]] = {}
        self._bases: dict[str, _Basis] = {}
        self._fits: dict[str, Fit] = {}
        self._files: set[str] = set()
        self._failed_s: dict[str, float] = {}
        self._positions: tuple[int, ...] = ()
        self._moved_s = self._listed_s = -math.inf
        self._resume_s = dict.fromkeys((URGENT_SHARE, ROUTINE_SHARE), 0.0)

    def step(self) -> None:
        """Fits the phases that are due, the longest waiting first."""
        if (version := self._config_sync.current) is None or not self._heartbeats.last.time_ms:
            return
        # Others already log an unavailable store, and consumers that are not ready.
        with suppress(StoreUnavailable, Unavailable):
            self._follow(version)
            if self._running:
                wanted = self._store.note_keys(FITS_WANTED)
                self._read_positions()
                for key in sorted(self._running, key=lambda key: self._bases.get(key, _NEVER).time_s):
                    if version is self._config_sync.current and (share := self._share(key, key in wanted)):
                        self._attempt(version, key, share)
        self._runner.rest()

    def _follow(self, version: Version) -> None:
        """Forgets the fits that the store or the archive has lost, and deletes those of ended phases."""
        if version is not self._version:
            specs = ((phase, PhaseSpec.of(phase, version)) for phase in version.running_phases)
            self._running = {
                spec.key: (phase, spec, spec.live) for phase, spec in specs if fitted_measures(spec)
            }
        elif time.monotonic() < self._listed_s + _LIST_S:
            return
        self._fits, self._files = read_fits(self._store), predictions.names(self._storage)
        for kind in (FITS, FITS_WANTED):
            for key in self._store.note_keys(kind) - self._running.keys():
                self._store.drop_note(kind, key)
        self._fits = {key: fit for key, fit in self._fits.items() if key in self._running}
        whole = (key for key, fit in self._fits.items() if fit.published.files.keys() <= self._files)
        self._bases = {key: self._bases[key] for key in whole if key in self._bases}
        self._delete_unused()
        if self._version is None and self._heartbeats.last.records > SMALL_RECORDS:
            self._resume(version)
        self._version, self._listed_s = version, time.monotonic()

    def _resume(self, version: Version) -> None:
        """After a restart, the fits that are still right are not urgent. They are renewed in their turn."""
        for key, fit in self._fits.items():
            if fit.version == version.version and fit.published.files.keys() <= self._files:
                rules = self._rules(self._running[key][1], fit.imports, fit.erasures, 0)
                self._bases[key] = _Basis(rules, fit.positions, -math.inf)

    def _read_positions(self) -> None:
        found = statuses(self._store, self._config_sync.partitions())
        if (positions := tuple(each.position if each else 0 for each in found)) != self._positions:
            self._positions, self._moved_s = positions, time.monotonic()

    def _rules(self, spec: PhaseSpec, imports: int, erasures: int, missing: int) -> tuple[object, ...]:
        return self._running[spec.key][2], spec.overridden, spec.excluded, imports, erasures, missing

    def _share(self, key: str, wanted: bool) -> float | None:
        """The share of the time that the phase's next fit counts against. None unless it is due."""
        beat, basis, now_s = self._heartbeats.last, self._bases.get(key), time.monotonic()
        _, spec, measures = self._running[key]
        windowed = any(each.metric.window for each in measures.values())
        small, share = beat.records <= SMALL_RECORDS, None
        if (
            not basis
            or basis.rules != self._rules(spec, beat.imports, beat.erasures, beat.missing_records)
            or (wanted and small)
        ):
            share = URGENT_SHARE
        elif basis.positions != self._positions:
            grown = sum(self._positions) >= _GROWTH * sum(basis.positions)
            if grown or now_s >= min(self._moved_s + _QUIET_S, basis.time_s + _OLDEST_S[small]):
                share = ROUTINE_SHARE
        elif now_s >= basis.time_s + _OLDEST_S[small and windowed]:
            share = ROUTINE_SHARE
        return share if share and now_s >= max(self._resume_s[share], self._failed_s.get(key, 0)) else None

    def _attempt(self, version: Version, key: str, share: float) -> None:
        started_s, paused_s = time.monotonic(), self._runner.paused_s
        try:
            self._refit(version, key, urgent=share == URGENT_SHARE)
        except (Erased, VanishedFile, DamagedFile):
            self._views.forget()
        except (StoreUnavailable, Unavailable):
            raise
        except Exception:
            self._failed_s[key] = time.monotonic() + _RETRY_S
            raise
        finally:
            spent_s = time.monotonic() - started_s - (self._runner.paused_s - paused_s)
            # A token bucket, so that a few quick fits can follow each other.
            earliest_s = time.monotonic() - spent_s - _BURST_S / share
            self._resume_s[share] = max(self._resume_s[share], earliest_s) + spent_s / share

    def _refit(self, version: Version, key: str, *, urgent: bool) -> None:
        (phase, spec, _), beat = self._running[key], self._heartbeats.last
        self._store.drop_note(FITS_WANTED, key)
        self._read_positions()
        positions, counts = self._positions, (beat.imports, beat.erasures, beat.missing_records)
        published, small = Published(), beat.records <= SMALL_RECORDS
        if not self._is_too_small(phase):
            # Only a current view has the consumers flush.
            current = small and (urgent or time.monotonic() >= self._moved_s + _QUIET_S)
            view = self._views.current() if current else self._views.recent()
            manifest, positions = view.snapshot.manifest, view.positions
            missing = sum(each.records for each in view.snapshot.missing)
            counts, basis = (len(manifest.imports), len(manifest.erasures), missing), self._bases.get(key)
            if not urgent and basis and self._positions != positions == basis.positions:
                return
            published = self._publish(spec, view)
        self._announce(version, spec, published, positions, *counts[:2])
        self._bases[key] = _Basis(self._rules(spec, *counts), positions, time.monotonic())

    def _is_too_small(self, phase: Phase) -> bool:
        """By the live tier's count, which lacks an import's members for a while."""
        live = add_up(read_published(self._store, len(self._positions), phase), phase, ())
        current = all(each and each.imports >= self._heartbeats.last.imports for each in live.statuses)
        return current and sum(arm.units for arm in live.summary.exposed.arms.values()) < MIN_MEMBERS

    def _publish(self, spec: PhaseSpec, view: View) -> Published:
        files, erasures = {}, len(view.snapshot.manifest.erasures)
        with self._runner.running(view.snapshot) as (engine, snapshot):
            caps, by_shard = predict(engine, snapshot, spec, view.as_of_ms(None), self._members)
        for partitions, found in by_shard:
            with self._heartbeats.writing(view.snapshot):
                self._files.add(name := predictions.write(self._storage, found, erasures, self._files))
            files[name] = partitions
        return Published(files=files, caps=caps)

    def _announce(
        self,
        version: Version,
        spec: PhaseSpec,
        published: Published,
        positions: Sequence[int],
        imports: int,
        erasures: int,
    ) -> None:
        last = self._fits.get(spec.key)
        changed_ms = last.changed_ms if last else 0
        if changed := published != (last.published if last else Published()):
            changed_ms = max([now_ms(), *(each.changed_ms + 1 for each in self._fits.values())])
        fit = Fit(
            published=published,
            changed_ms=changed_ms,
            version=version.version,
            measures=fitted_measures(spec),
            positions=tuple(positions),
            imports=imports,
            erasures=erasures,
        )
        self._store.put_note(FITS, spec.key, fit.model_dump_json().encode())
        if changed or not last or last.erasures != erasures:
            self._store.put_note(*FITS_CHANGED, secrets.token_bytes(8))
        self._fits[spec.key] = fit
        self._delete_unused()

    def _delete_unused(self) -> None:
        used = {name for fit in self._fits.values() for name in fit.published.files}
        for name in self._files - used:
            self._storage.delete(name)
        self._files &= used


_NEVER = _Basis((), (), -math.inf)
