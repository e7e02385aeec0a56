"""The examples in the README and the reference pages, run as they are written."""

import json
import re
import shlex
from base64 import b64encode

import duckdb
import pytest

from evenhand import Client
from evenhand_service.runtime.subscribers import parse_subscribers
from tests.support.evenhand import Server, evenhand
from tests.support.manual import DOCS, README, blocks, follow, matches, run
from tests.support.waiting import eventually

CONFIG = (DOCS.parent / "config/experiments.yaml").read_text()


def serving(directory, config):
    (directory / "experiments.yaml").write_text(config)
    return Server(directory / ".evenhand", "--config", directory / "experiments.yaml", admin_token=None)


def block(page, language, having):
    [found] = [each for each in blocks(DOCS / page, language) if having in each]
    return found


def session(page, having):
    """The commands of a console block, and all that they are shown to print."""
    text = block(page, "console", having)
    commands = "".join(re.findall(r"^\$ (.*\n)", text, re.MULTILINE))
    return f"TOKEN=$(cat .evenhand/admin-token)\n{commands}", re.sub(r"(?m)^\$ .*\n", "", text)


def test_the_readme_gets_a_new_user_to_a_report(tmp_path):
    init, serve = (shlex.split(line, comments=True) for line in blocks(README, "sh")[1].splitlines())
    assert (init, serve[:3]) == (["evenhand", "init"], ["evenhand", "serve", "--config"])
    evenhand("init", tmp_path / serve[3])
    with serving(tmp_path, (tmp_path / serve[3]).read_text()) as server:
        follow(server, README)


class TestWithTheExampleConfig:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with serving(tmp_path_factory.mktemp("examples"), CONFIG) as server:
            yield server

    @pytest.mark.parametrize(("page", "having"), [("http.md", "/v1/assign"), ("cli.md", "evenhand explain")])
    def test_a_command_prints_what_its_page_shows(self, server, page, having):
        commands, shown = session(page, having)
        assert matches(shown, printed := run(server, commands)), printed

    def test_lowering_the_traffic_is_refused_as_shown(self, server):
        (server.data_dir.parent / "experiments.yaml").write_text(
            CONFIG.replace("traffic: 0.5", "traffic: 0.3")
        )
        commands, shown = session("cli.md", "config plan")
        assert matches(shown, printed := run(server, f"exec 2>&1\n{commands.strip()} || true")), printed

    @pytest.mark.parametrize(
        ("page", "having"), [("http.md", "o-5"), ("http.md", "losses"), ("config.md", "r7")]
    )
    def test_the_events_are_accepted(self, server, page, having):
        body = json.loads(block(page, "json", having))
        body = body if "events" in body else {"events": [body]}
        assert server.client.post("/v1/events", json=body).json() == {"accepted": len(body["events"])}

    def test_a_bad_event_gets_the_error_that_is_shown(self, server):
        events = [{"type": "purchase", "unit": "u1", "value": value} for value in (12, "12")]
        shown = json.loads(block("http.md", "json", "about:blank"))
        assert server.client.post("/v1/events", json={"events": events}).json() == shown

    def test_a_token_is_made_listed_revoked_and_audited(self, server):
        printed = run(server, block("people.md", "sh", "token create"))
        assert matches("evh_...ci-ranking editor active ranking-team...Revoked ci-ranking.", printed), printed
        assert run(server, block("people.md", "sh", "audit")).count("ci-ranking") == 2

    def test_a_tracked_click_shows_in_the_breakdowns(self, server):
        with Client(server.url, deadline_s=30) as client:
            # The experiment has only half of the traffic.
            for user in (f"u{number}" for number in range(20)):
                client.assign(user)
                exec(block("client.md", "python", "surface"), {"client": client, "user": user})
        commands, _ = session("breakdowns.md", "--by")
        eventually(lambda: matches("...ctr by property:surface...search...", run(server, commands)))
        assert '"dimension":"days_since_exposure"' in run(server, commands)

    @pytest.mark.calibrate
    def test_an_erasure_answers_with_the_fields_that_are_shown(self, server):
        commands, shown = session("http.md", "/v1/erasures")
        assert json.loads(run(server, commands)).keys() == json.loads(shown).keys()


@pytest.mark.calibrate
def test_the_bandit_is_served_scored_and_cut_as_its_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path, block("bandits.md", "yaml", "bandit")) as server:
        commands, shown = session("bandits.md", "/v1/assign")
        assert matches(f"{shown}...", printed := run(server, commands)), printed
        with Client(server.url, deadline_s=30) as client:
            for number in range(500):
                client.assign(f"u{number}", attributes={"country": "US"})
                exec(block("bandits.md", "python", "track"), {"client": client, "user": f"u{number}"})
        export, add_column, score = block("bandits.md", "sh", "--ope").splitlines()
        run(server, export)
        duckdb.connect().execute(shlex.split(add_column)[-1]).close()
        assert "mine" in run(server, score)
        run(server, block("bandits.md", "sh", "halt"))
        answers = [server.client.post("/v1/assign", json={"unit": "u5", "id": str(n)}) for n in range(50)]
        assert {each.json()["layers"]["ranking"]["arm"] for each in answers} == {"a", "b"}


@pytest.mark.calibrate
def test_the_client_merges_both_rankers_lists_as_its_page_says(tmp_path):
    config = block("interleaving.md", "yaml", "interleaving").replace("traffic: 0.1", "traffic: 1")
    shown = []
    names = {"user": "u1", "query": "q", "request_id": "r1", "item": "tower-0", "show": shown.extend}
    names["search"] = lambda _, model: [f"{model}-{rank}" for rank in range(10)]
    with serving(tmp_path, config) as server, Client(server.url, deadline_s=30) as client:
        exec(block("client.md", "python", "interleave"), names | {"client": client})
    assert set(shown) == {f"{model}-{rank}" for model in ("gbdt", "tower") for rank in range(5)}


def test_the_subscribers_are_read_once_the_secret_is_filled_in():
    text = block("notifications.md", "yaml", "kinds").replace("BASE64", b64encode(bytes(32)).decode())
    assert [each.name for each in parse_subscribers(text)] == ["ranking-channel", "launch-log"]
