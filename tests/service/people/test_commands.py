"""The token and audit commands, and what import, backup and restore do with tokens and the log."""

import json
import sys
from contextlib import closing

import pytest

from evenhand_service.cli.main import main
from evenhand_service.people.audit import AuditLog
from evenhand_service.people.credentials import Credentials
from evenhand_service.people.tokens import Tokens
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import open_store
from tests.service.api.harness import CONFIG
from tests.support.evenhand import ADMIN_TOKEN, Server


@pytest.fixture
def run(monkeypatch, capsys):
    """In this process, which saves a second a command."""

    def run(*arguments, status=0, token=ADMIN_TOKEN):
        monkeypatch.setenv("EVENHAND_TOKEN", token)
        monkeypatch.setattr(sys, "argv", ["evenhand", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "data") as running:
        running.apply(CONFIG)
        yield running


def test_a_token_is_made_used_listed_and_revoked(server, run):
    at = ("--url", server.url)
    secret = run(
        "token", "create", "ci", "--role", "editor", "--expires", "90d", "--group", "ranking", *at
    ).out.strip()
    run("halt", "grid", "--author", "not-me", *at, token=secret)
    assert "needs the admin role" in run("token", "list", *at, token=secret, status=1).err
    assert run("token", "list", *at).out.splitlines()[1].split()[:4] == ["ci", "editor", "active", "ranking"]
    assert run("token", "revoke", "ci", "--author", "me", *at).out == "Revoked ci.\n"
    assert "The token ci was revoked" in run("config", "history", *at, token=secret, status=1).err
    rows = [" ".join(line.split()[2:]) for line in run("audit", "--limit", 2, *at).out.splitlines()[1:]]
    assert rows[0] == "me (self-declared) token revoke ci" and rows[1].startswith("ci config halt version 2")


def test_an_import_is_in_the_log_by_either_way_to_the_server(server, run, tmp_path):
    (file := tmp_path / "past.csv").write_text(f"type,unit,time\nclick,u1,{now_ms() - 5000}\n")
    at = ("--url", server.url)
    secret = json.loads(run("token", "create", "loader", "--role", "admin", "--json", *at).out)["token"]
    run("import", file, "--wait", 0, *at, token=secret)
    run("import", file, "--wait", 0, "--data-dir", server.data_dir, "--author", "me")
    entries = json.loads(run("audit", "--topic", "import", "--json", *at).out)["entries"]
    assert [(each["author"], each["self_declared"], each["detail"]) for each in entries] == [
        ("me", True, "1 row from past.csv"),
        ("loader", False, "1 row from past.csv"),
    ]


def test_a_restore_keeps_tokens_revocations_and_the_log_and_applies_later_ones(server, run, tmp_path):
    def restored(name, *options):
        warning = run("restore", tmp_path / "backup", "--data-dir", tmp_path / name, *options).err
        settings = Settings(data_dir=tmp_path / name)
        with closing(open_store(settings)) as store:
            tokens = Tokens(Credentials(settings, store), AuditLog(settings, store))
            found = {each.name: each.status for each in tokens.all()}
            assert {each.kind for each in tokens.credentials.all()} == {"token"}
            last = tokens.audit.page([], topic="token", before=None, limit=1).entries[0].detail
        return [found[name] for name in ("kept", "before", "after")], last, "after, kept" in warning

    for name in ("kept", "before", "after"):
        server.admin.post("/v1/tokens", json={"name": name, "role": "viewer"}).raise_for_status()
    server.admin.post("/sign-in", data={"secret": ADMIN_TOKEN}).raise_for_status()
    server.admin.delete("/v1/tokens/before").raise_for_status()
    run("backup", tmp_path / "backup", "--url", server.url, "--wait", 0)
    server.admin.delete("/v1/tokens/after").raise_for_status()
    run("backup", tmp_path / "later", "--url", server.url, "--wait", 0)
    assert restored("alone") == (["active", "revoked", "active"], "before", True)
    places = (tmp_path / "later", server.data_dir, server.data_dir / "archive")
    for number, source in enumerate([("--url", server.url), *(("--erasures-from", each) for each in places)]):
        assert restored(f"told-{number}", *source) == (["active", "revoked", "revoked"], "after", False)
