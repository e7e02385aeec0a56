"""The rollup: one partition's live results, kept by incremental view maintenance with retractions.

The view is the running phases' sums by arm. Most events only add to it. One that changes the past, such as an
earlier first exposure, has its unit's contribution retracted and then recomputed from `unit_history`.

One click's way through the files, from `Rollup.fold` in `rollup`:

1. `encoding` makes it a row of `events`, with codes from `vocabulary` and a unit number from `units`.
2. `incremental` drives the rest. First `duplicate_event_ids` drops the click if its id has been seen.
3. `unit_state` loads the unit's `members`: a row for each phase that `enrolment` has put it in.
4. `attribution` finds the members and totals that the click counts for, according to `layout`.
5. `aggregates` replaces the unit's old moments with its new ones, in each metric's `accumulator`.
6. `event_index` stores the click, for any later recomputation.
7. On the next `Rollup.documents`, `summaries` reads out the phases that have changed.
"""

from evenhand_service.pipeline.rollup.rollup import Rollup

__all__ = ["Rollup"]
