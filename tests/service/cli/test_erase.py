"""`evenhand erase`: its input, and how it follows an erasure. tests/system has the erasure itself."""

import pytest

from evenhand.errors import InvalidInput
from evenhand_service.cli import erase
from evenhand_service.cli.admin_client import ErrorResponse
from evenhand_service.state.erasures import MAX_UNITS
from tests.support.evenhand import evenhand
from tests.support.process import free_port

WAITING = {"id": "ab", "done": False, "step": 0, "waiting_for": "a node"}
DONE = WAITING | {"done": True, "units": 2, "unit_type": "user", "records": 1204, "in_config": []}


class Replies:
    def __init__(self, *replies):
        self.replies, self.calls = list(replies), []

    def call(self, method, path, **request):
        self.calls.append((method, path, request))
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        return dict(reply)


def test_it_outlasts_a_restart_and_sends_the_same_request_to_an_emptied_store(monkeypatch):
    monkeypatch.setattr(erase, "_POLL_S", 0)
    gone = ErrorResponse({"code": "not_found", "detail": "There is no erasure."})
    server = Replies(WAITING, InvalidInput("Cannot reach it."), WAITING, gone, WAITING, DONE)
    assert erase._erase(server, {"units": ["u1"]}) == DONE
    first, again = (call for call in server.calls if call[0] == "POST")
    assert first == again and first[2]["headers"]["idempotency-key"]


def test_a_server_that_stays_away_is_an_error_and_never_done(monkeypatch):
    monkeypatch.setattr(erase, "_PATIENCE_S", 0)
    with pytest.raises(InvalidInput, match=r"Cannot reach it. Erasure ab goes on"):
        erase._erase(Replies(WAITING, InvalidInput("Cannot reach it.")), {"units": ["u1"]})


def test_the_answer_names_what_the_config_keeps():
    mention = {"index": 1, "field": "exclude_units", "version": 7}
    assert erase.describe(DONE | {"in_config": [mention]}, ["u1", "bot"]) == [
        "Erased 2 units of type user: 1,204 records removed.",
        "The config's history is never rewritten, and still names:",
        '  "bot" in exclude_units, from version 7',
    ]


def test_no_units_and_too_many_are_refused_before_any_request(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    assert "Give the ids" in evenhand("erase", "--url", url, status=1).stderr
    (path := tmp_path / "ids.txt").write_text("\n".join(map(str, range(MAX_UNITS + 1))))
    assert "at most 100,000 units" in evenhand("erase", "--from", path, "--url", url, status=1).stderr
