"""Requests that schemathesis makes from the OpenAPI document, valid and not, never get a server error."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.api.harness import KEY, scrape
from tests.stress.capped import capped_server
from tests.support.evenhand import ADMIN_TOKEN

# Half of the names are real, since a made-up one goes no further than a 404.
SETTINGS = f"""
[auth.openapi.apiKey]
bearer = "{KEY}"
[auth.openapi.adminToken]
bearer = "{ADMIN_TOKEN}"
[dictionaries.experiments]
values = ["two-tower", "grid"]
[dictionaries.flags]
values = ["model", "columns"]
[parameters]
"path.name" = {{ dictionary = "experiments", probability = 0.5 }}
"path.key" = {{ dictionary = "flags", probability = 0.5 }}
"""
CHECKS = "not_a_server_error,response_schema_conformance"


@pytest.mark.parametrize(
    ("phases", "examples"),
    [
        ("examples,fuzzing", 5),
        pytest.param(
            "examples,coverage,fuzzing", 100, marks=[pytest.mark.calibrate, pytest.mark.timeout(1800)]
        ),
    ],
)
def test_no_request_gets_a_server_error_or_an_answer_unlike_its_schema(tmp_path, phases, examples):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    with capped_server(tmp_path / "data") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", phases, "--max-examples", str(examples), "--seed", "1"]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"]
        command += ["--max-redirects", "0", "--request-timeout", "60"]
        done = subprocess.run(command, cwd=tmp_path, env={"NO_PROXY": "*"}, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr

        samples = scrape(server.admin)
        assert samples["evenhand_http_requests_total", "assign", "2xx"] > 0
        assert samples["evenhand_http_requests_total", "assign", "4xx"] > 0
        assert server.admin.get("/v1/config").json()["version"] > 1, "no edit got through"
