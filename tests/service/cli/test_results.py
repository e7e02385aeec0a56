"""`evenhand results` against a real server."""

import json
import subprocess

from tests.support.evenhand import ADMIN_TOKEN, EVENHAND, Server
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
layers: {ranking: {experiments: {two-tower: {traffic: 1, arms: [{name: control}, {name: treatment}]}}}}
"""


def test_the_command_prints_the_servers_report_in_each_form(tmp_path):
    with Server(tmp_path / "data") as server:

        def results(*options):
            command = [EVENHAND, "results", "two-tower", "--url", server.url, *options]
            environment = {"EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
            return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

        def counted():
            report = server.admin.get("/v1/experiments/two-tower/results?by=country").json()
            return sum(report["breakdown"]["segments"].get("DE", {"units": {}})["units"].values()) == 300

        server.apply(CONFIG)
        requests = [{"unit": unit, "attributes": {"country": "DE"}} for unit in range(300)]
        server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
        eventually(counted)

        assert sum(arm["units"] for arm in json.loads(results("--json").stdout)["arms"].values()) == 300
        assert "DE (300 units)" in results("--by", "country").stdout
        assert "**KEEP RUNNING.**" in results("--markdown", "--phase", "1").stdout
        refused = results("--phase", "7")
        assert (refused.returncode, refused.stderr[:6]) == (1, "Error:")
