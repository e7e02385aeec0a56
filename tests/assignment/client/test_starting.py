"""The first five minutes: `init`, the schema for editors, and the example recommender."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from evenhand.config.json_schema import config_schema
from evenhand.config.loading import load_config
from evenhand.errors import InvalidConfig, InvalidInput
from evenhand.versions import edits
from evenhand_service.cli.init import init
from tests.assignment.client.world import CONFIG
from tests.support.evenhand import EVENHAND, Server
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]
STARTER = (ROOT / "service/evenhand_service/cli/starter.yaml").read_text()
VALIDATOR = Draft7Validator(config_schema())


def test_the_example_runs_on_the_config_from_init_and_its_lift_is_found(tmp_path):
    subprocess.run([EVENHAND, "init"], cwd=tmp_path, check=True, capture_output=True)
    with Server(tmp_path / "data", config=tmp_path / "experiments.yaml").start() as server:
        command = [sys.executable, ROOT / "docs/recommender.py", server.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")

        def lift_is_clear():
            report = server.admin.get("/v1/experiments/personal-ranking/results").json()
            healthy = all(check["status"] == "pass" for check in report["health"].values())
            return healthy and report["metrics"]["ctr"]["comparisons"]["treatment"]["lift_interval"][0] > 0

        eventually(lift_is_clear, ignoring=(KeyError, TypeError))


def test_init_names_its_schema_and_never_overwrites(tmp_path):
    file = tmp_path / "new" / "experiments.yaml"
    init(file)
    beside = file.with_name(re.match(r"# yaml-language-server: \$schema=(.+)", file.read_text())[1])
    assert json.loads(beside.read_text()) == config_schema()
    for path in (file, beside):
        path.write_text("mine")
    with pytest.raises(InvalidInput, match="already exists"):
        init(file)
    init(file.with_name("other.yaml"))
    assert file.read_text() == beside.read_text() == "mine"


def test_the_schema_is_valid_and_takes_real_configs_as_written_and_as_shown():
    Draft7Validator.check_schema(config_schema())
    uncommented = re.sub(r"(?m)^( {8})# ", r"\1", STARTER)
    documented = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.DOTALL)[1]
    files = [ROOT / "config/experiments.yaml", ROOT / "service/evenhand_service/demo/experiments.yaml"]
    assert "\n        phase: 2" in uncommented
    blank = re.sub(r"hypothesis: .*", "hypothesis:", STARTER)
    for text in [STARTER, uncommented, blank, documented, CONFIG, *(file.read_text() for file in files)]:
        VALIDATOR.validate(yaml.safe_load(text))
        VALIDATOR.validate(edits.apply(None, load_config(text), author="", now_ms=0).as_file())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("traffic: 0.5", "trafic: 0.5"),
        ("traffic: 0.5", "traffic: 50"),
        ("7d", "a week"),
        ("better: lower", "better: less"),
        ("latency_p95: 0.10", "latency_p95: 10%"),
        ("personal-ranking:", "personal ranking:"),
        ("- {name: control}", ""),
        ("dimensions:", "holdout: {name: all, traffic: 1}\ndimensions:"),
    ],
)
def test_the_schema_marks_what_the_loader_refuses(right, wrong):
    text = STARTER.replace(right, wrong)
    with pytest.raises(InvalidConfig):
        load_config(text)
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
