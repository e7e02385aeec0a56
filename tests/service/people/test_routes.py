"""Every route of the app, asked in every role."""

import re
from contextlib import ExitStack

import httpx
import pytest
from fastapi import FastAPI

from evenhand_service.api.route_roles import least_roles
from tests.service.api.harness import KEY, TOKEN, bearer, running_worker
from tests.service.people.route_table import ADMITS, PAGE, page_with, routes_of

CHANGE_NOTHING = {
    "/sign-in",
    "/sign-out",
    "/v1/sign-in-code",
    "/v1/explain",
    "/v1/config/plan",
    "/v1/config/pull",
    "/v1/experiments/{name}/ship/plan",
}
"""The only routes below an editor's that take more than a GET, but for a caller's."""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker")) as running:
        yield running


@pytest.fixture(scope="module")
def secrets(worker):
    def create(name, role):
        return worker.admin.post("/v1/tokens", json={"name": name, "role": role}).json()["token"]

    return {role: create(f"a-{role}", role) for role in ("caller", "viewer", "editor", "admin")} | {
        "revoked": create("revoked", "admin")
    }


@pytest.fixture(scope="module")
def sessions(worker, secrets):
    """Each one's client, and the key that its writes need."""
    with ExitStack() as stack:
        found = {}
        for role in ("viewer", "editor", "admin", "revoked"):
            client = stack.enter_context(
                httpx.Client(base_url=worker.admin.base_url, trust_env=False, verify=False)
            )
            found[role] = client, client.post("/sign-in", data={"secret": secrets[role]}).json()["key"]
        worker.admin.delete("/v1/tokens/revoked").raise_for_status()
        yield found


def ask(client, method, path, **request):
    """It names nothing that exists, and a span that is refused, so it neither changes nor awaits anything."""
    return client.request(
        method, re.sub(r"\{\w+\}", "999", path), params={"span": "?"}, **request
    ).status_code


def guarded(worker):
    return {route: least for route, least in routes_of(worker).items() if least}


def is_page(path):
    return not path.startswith(("/v1/", "/ofrep/"))


def test_the_manual_has_every_route_with_its_roles(worker):
    assert PAGE.read_text() == page_with(routes_of(worker)), (
        "Run `.venv/bin/python -m tests.service.people.route_table`, and review docs/routes.md."
    )


def test_a_route_that_declares_no_role_stops_the_app_from_starting():
    (app := FastAPI(docs_url=None, redoc_url=None)).get("/forgotten")(lambda: None)
    with pytest.raises(TypeError, match="/forgotten declares no least role"):
        least_roles(app)


def test_a_route_that_can_change_something_needs_an_editor(worker):
    lax = {
        path
        for (method, path), least in routes_of(worker).items()
        if method != "GET" and least in (None, "viewer")
    }
    assert lax == CHANGE_NOTHING


@pytest.mark.usefixtures("sessions")
def test_each_token_gets_into_exactly_the_routes_of_its_role(worker, secrets):
    holders = [*secrets.items(), ("nobody", None), ("caller", KEY), ("admin", TOKEN)]
    for (method, path), least in guarded(worker).items():
        for role, secret in holders:
            status = ask(worker.anonymous, method, path, headers=bearer(secret))
            if role in ADMITS[least]:
                assert status not in (401, 403, 500), (method, path, role)
            else:
                assert status == (401 if role in ("nobody", "revoked") else 403), (method, path, role)


def test_each_session_gets_into_exactly_the_pages_of_its_role_and_writes_only_with_its_key(worker, sessions):
    for (method, path), least in guarded(worker).items():
        for role, (client, key) in sessions.items():
            status = ask(client, method, path, data=None if method == "GET" else {"key": key})
            if not is_page(path) or role == "revoked":
                assert status == 401, (method, path, role)
            elif role not in ADMITS[least]:
                assert status == 403, (method, path, role)
            else:
                assert status not in (401, 403, 500), (method, path, role)
                if method != "GET" and path not in CHANGE_NOTHING:
                    assert ask(client, method, path, data={"key": "wrong"}) == 401, (method, path, role)
