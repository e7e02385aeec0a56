import json
import subprocess
import sys

import pytest

from evenhand_service.runtime.settings import Settings

SCRIPT = r"""
import logging, warnings
from evenhand_service.runtime import logs
from evenhand_service.runtime.settings import Settings

settings = Settings.load()
logs.configure(settings)
log = logging.getLogger("app")
log.info("at %s", settings.redis.get_secret_value(), extra={"partition": 3, "key": "hunter-key"})
log.info("user text: %s", "a\nforged line \x1b[2J s3://id:hunter-s3@bucket")
warnings.warn(settings.webhook_url.get_secret_value())
raise ValueError(settings.redis_password.get_secret_value(), "hunter@url")
"""


def run(log_format):
    settings = Settings(
        redis="redis://:hunter%40url@127.0.0.1:1",
        redis_password="hunter\\'é",
        kafka="127.0.0.1:2",
        api_key="hunter-key",
        webhook_url="http://127.0.0.1:3/hunter-hook",
        log_format=log_format,
    )
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.run(command, env=settings.environ(), capture_output=True, encoding="utf-8").stderr


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_no_secret_or_raw_control_character_is_logged(log_format):
    logged = run(log_format)
    assert "redis://***@127.0.0.1:1" in logged
    assert "ValueError" in logged
    assert "hunter" not in logged
    assert "\x1b" not in logged
    assert "\nforged" not in logged


def test_logs_that_go_to_a_pipe_are_a_json_object_a_line():
    records = [json.loads(line) for line in run("auto").splitlines()]
    assert [record["level"] for record in records] == ["info", "info", "warning", "critical"]
    assert (records[0]["logger"], records[0]["partition"]) == ("app", 3)
    assert "Traceback" in records[-1]["exception"]
