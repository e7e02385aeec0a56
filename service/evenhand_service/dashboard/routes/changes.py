"""The one way in which a page changes the config: it shows the plan, then applies exactly that, once.

A confirmation sends the fields as they are on the screen, with the plan's version and digest. The edit is
made again from those, and is committed only if it gives the same config from the same version.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse

from evenhand.config.fields import canonical
from evenhand.errors import ErrorDetail, InvalidConfig, InvalidInput, VersionConflict
from evenhand.versions.lifecycle import BEFORE_ANY_FILE
from evenhand.versions.model import Version
from evenhand.versions.plan import Plan
from evenhand.versions.ramp_and_ship import plan_edit
from evenhand_service.api.dependencies import Who, Worker
from evenhand_service.api.errors import HttpProblem
from evenhand_service.api.routes.config import newest
from evenhand_service.dashboard.forms import plan_wording, refusal_wording
from evenhand_service.dashboard.forms.fields import Fields
from evenhand_service.dashboard.routes.common import editor_of, page
from evenhand_service.people.owners import refusals
from evenhand_service.results.power_warnings import power_warnings
from evenhand_service.runtime.clock import now_ms


@dataclass(frozen=True)
class Change:
    """An edit of one version, with the page that asks for it."""

    template: str
    context: Mapping[str, object]
    edit: Callable[..., Version]
    """Takes `author` and `now_ms`."""
    back: str
    lands_on: str | None = None
    """By default, the new version's page."""
    planner: Callable[[], Plan] | None = None
    reword: Callable[[InvalidConfig, Version], list[ErrorDetail]] = refusal_wording.reword
    warnings: list[str] = field(default_factory=list)


Propose = Callable[[Version, Fields], Change]


@dataclass
class _Changes:
    request: Request
    worker: Worker
    who: Who

    def get(self, propose: Propose, *, planned: bool = True) -> Response:
        return self._show(propose, Fields.sent(self.request.query_params), planned=planned)

    def post(self, propose: Propose, form: dict[str, str]) -> Response:
        """With a `step` of `plan` or `redraw`, nothing is changed."""
        fields = Fields.sent({**self.request.query_params, **form})
        if fields["step"]:
            return self._show(propose, fields, planned=fields["step"] == "plan")
        editor, lands_on = editor_of(self.worker, self.who, form), None

        def edit(base: Version | None) -> Version:
            nonlocal lands_on
            change = propose(base or BEFORE_ANY_FILE, fields)
            proposed, lands_on = change.edit(author=editor.author, now_ms=now_ms()), change.lands_on
            if fields["digest"] not in ("", _digest(proposed)):
                raise VersionConflict("The fields are not those that were planned.")
            return proposed

        try:
            number = editor.commit(edit).version
        except (VersionConflict, InvalidConfig):
            current = self._current()
            if not (change := self._repeated(propose, fields, current)):
                moved = fields["version"] != str(current.version)
                return self._show(propose, fields, stale="config" if moved else "form")
            number, lands_on = current.version, change.lands_on
        return RedirectResponse(lands_on or f"/history/{number}", 303)

    def earlier(self, number: str, current: Version) -> Version:
        """The version at which a form was opened."""
        if not (number.isascii() and number.isdigit() and len(number) < 19) or int(number) >= current.version:
            return current
        return self.worker.config_sync.version(int(number)) if int(number) else BEFORE_ANY_FILE

    def _current(self) -> Version:
        try:
            return newest(self.worker).version
        except HttpProblem as problem:
            if problem.details.code != "no_config":
                raise
            return BEFORE_ANY_FILE

    def _repeated(self, propose: Propose, fields: Fields, current: Version) -> Change | None:
        """The change, if it is the one that made the current version, as after a double click."""
        if fields["version"] == str(current.version - 1):
            with suppress(InvalidInput):
                change = propose(self.earlier(fields["version"], current), fields)
                again = change.edit(author=current.author, now_ms=current.time_ms)
                if (again.version, again.note, _digest(again)) == (
                    current.version,
                    current.note,
                    _digest(current),
                ):
                    return change
        return None

    def _show(self, propose: Propose, fields: Fields, *, planned: bool = True, stale: str = "") -> Response:
        current = self._current()
        change = propose(current, fields)
        shown: dict[str, Any] = {"plan": None, "errors": []}
        try:
            shown |= self._plan(current, change) if planned else {}
        except InvalidConfig as error:
            shown["errors"] = change.reword(error, current)
        shown |= {"current": current, "stale": stale, "back": change.back, "fields": fields}
        return page(change.template, 409 if stale else 200, **{**shown, **change.context})

    def _plan(self, current: Version, change: Change) -> dict[str, Any]:
        proposed = change.edit(author="", now_ms=now_ms())
        plan = change.planner() if change.planner else plan_edit(current, proposed)
        versions = self.worker.config_sync.version
        plan.warnings[:0] = change.warnings
        plan.warnings.extend(power_warnings(current, proposed, self.worker.results, versions, now_ms()))
        return {
            "plan": plan,
            "wording": plan_wording.word(current, proposed, plan),
            "digest": _digest(proposed),
            "errors": [ErrorDetail((), reason) for reason in refusals(self.who, current, proposed)],
        }


Changes = Annotated[_Changes, Depends()]


def _digest(version: Version) -> str:
    ships = [(phase.key, phase.ship.arm) for phase in version.latest_phases.values() if phase.ship]
    return sha256(canonical([version.config, ships])).hexdigest()
