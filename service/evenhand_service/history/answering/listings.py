"""What the monitor does for a running phase, done for an ended one: its digest, alarms and timeline."""

from dataclasses import replace

from evenhand_analysis.report.monitor_state import MonitorState, restored, update_monitor_state
from evenhand_service.results.assembly import Inputs, assemble
from evenhand_service.results.overview import store_digest
from evenhand_service.results.queries import Query
from evenhand_service.results.reports import MONITOR_STATE, Results
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import Answer
from evenhand_service.state.stores import Store


class Listings:
    def __init__(self, store: Store, results: Results) -> None:
        self._store, self._results = store, results
        self._states: dict[str, MonitorState] = {}
        """Of the unsettled phases, in case the store loses them."""
        self._made_from: dict[str, object] = {}
        self.provisional: set[str] = set()
        """The phases whose digest was made before the consumers had read to their end."""

    def monitor_state(self, query: Query) -> MonitorState:
        return restored(self._results.monitor_state(query.phase), self._states.get(query.key))

    def update(self, query: Query, answer: Answer, circumstances: object) -> None:
        """For an unsettled phase. No report is built unless the answer or the `circumstances` are new."""
        made_from = [(part.positions, part.as_of_ms) for part in answer.parts], circumstances
        if self._made_from.get(query.key) == made_from and query.key not in self.provisional:
            return
        inputs, phase = self._results.inputs(query), query.phase
        state = restored(inputs.monitor_state, self._states.get(query.key))
        report = assemble(replace(inputs, answer=answer, monitor_state=state), now_ms())
        state = self._states[query.key] = update_monitor_state(state, report)
        if state != inputs.monitor_state:
            self._store.put_note(MONITOR_STATE, phase.key, state.model_dump_json().encode())
        store_digest(self._store, query.version, phase, report)
        self._made_from[query.key] = made_from
        if report.complete and report.as_of and report.ended and report.as_of >= report.ended:
            self.provisional.discard(query.key)
        else:
            self.provisional.add(query.key)

    def settled_state(self, query: Query, answers: dict[str, Answer]) -> MonitorState:
        """The state to store with a settled phase's answers."""
        state = answers[query.key].monitor_state or self.monitor_state(query)
        inputs = replace(self._inputs(query, answers), monitor_state=state)
        return update_monitor_state(state, assemble(inputs, now_ms()))

    def settle(self, query: Query, answers: dict[str, Answer]) -> None:
        """The digest is all that stays in the store, or in memory."""
        frozen = {key: each.model_copy(update={"frozen": True}) for key, each in answers.items()}
        report = assemble(self._inputs(query, frozen), now_ms())
        store_digest(self._store, query.version, query.phase, report)
        self._store.drop_note(MONITOR_STATE, query.key)
        self._states.pop(query.key, None)
        self._made_from.pop(query.key, None)
        self.provisional.discard(query.key)

    def _inputs(self, query: Query, answers: dict[str, Answer]) -> Inputs:
        inputs = self._results.inputs(query)
        others = {
            topic: each._replace(answer=answers.get(each.query.key)) for topic, each in inputs.others.items()
        }
        return replace(inputs, answer=answers[query.key], others=others)
