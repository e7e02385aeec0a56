"""The listing of arriving events, on a real server: over HTTP, in the terminal and on the dashboard."""

import json
from pathlib import Path

from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
metrics:
  revenue: {sum: purchase}
"""
SECRET, MARKUP = "erase-me-the-query", "<script>\x1b[2J"


def test_what_was_just_sent_is_listed_everywhere_until_its_unit_is_erased(tmp_path):
    with Server(tmp_path / "data") as server:
        server.apply(CONFIG)

        def run(*arguments, **options):
            return evenhand(*arguments, "--url", server.url, **options, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)

        def send(unit, **properties):
            event = {"type": "click", "unit": unit, "properties": properties, "attributes": {"country": "DE"}}
            server.client.post("/v1/events", json={"events": [event]}).raise_for_status()

        def listed():
            found = server.admin.get("/v1/event-types", params={"span": "1h"}).json()
            if not (found["listing"] and found["listing"]["types"]):
                return found["pending"], 0, {}
            click = found["listing"]["types"][0]
            values = {each["name"]: [v["value"] for v in each["values"]] for each in click["properties"]}
            return found["pending"], click["events"], values

        send("stays", position=1, query=MARKUP)
        eventually(lambda: listed() == (False, 1, {"position": [1], "query": [MARKUP], "country": ["DE"]}))
        send("goes", query=SECRET)
        eventually(lambda: listed()[2]["query"] == [MARKUP, SECRET])

        said = run("events").stdout
        assert SECRET in said and "\x1b" not in said
        assert ["purchase", "0", "0", "not", "arriving", "revenue"] in map(str.split, said.splitlines())
        assert json.loads(run("events", "--json").stdout)["listing"]["events"] == 2
        page = server.admin.get("/events").text
        assert SECRET in page and "&lt;script&gt;" in page and "Read by ctr" in page
        assert server.client.get("/v1/event-types").status_code == 401
        assert "'1h'" in server.admin.get("/v1/event-types", params={"span": "2y"}).json()["detail"]

        run("erase", "goes")
        assert SECRET.encode() not in b"".join(map(Path.read_bytes, server.data_dir.glob("store.sqlite*")))
        eventually(lambda: listed()[1:] == (1, {"position": [1], "query": [MARKUP], "country": ["DE"]}))
