import os
import stat

import pytest

from evenhand.errors import InvalidInput
from evenhand_service.runtime.settings import Settings

CLUSTER = {"redis": "redis://127.0.0.1:1", "kafka": "127.0.0.1:2"}


def test_an_option_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("EVENHAND_PORT", "9000")
    monkeypatch.setenv("EVENHAND_WORKERS", "3")
    settings = Settings.load(port=9001, workers=None)
    assert (settings.port, settings.workers, settings.host) == (9001, 3, "127.0.0.1")


def test_a_secret_is_read_from_a_file_as_an_editor_saves_it(monkeypatch, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    monkeypatch.setenv("EVENHAND_API_KEY_FILE", str(tmp_path / "key"))
    settings = Settings.load()
    assert settings.api_key.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize("content", [None, b"\n", b"\xff\xfe"])
def test_a_missing_empty_or_binary_secret_file_never_means_no_secret(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "key").write_bytes(content)
    monkeypatch.setenv("EVENHAND_API_KEY_FILE", str(tmp_path / "key"))
    with pytest.raises(InvalidInput, match="EVENHAND_API_KEY_FILE"):
        Settings.load()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": 70000}, r"EVENHAND_PORT.*65535, got '70000'"),
        ({"namespace": "../x"}, r"EVENHAND_NAMESPACE.*'\.\./x'"),
        ({"redis": CLUSTER["redis"]}, "both --redis and --kafka"),
        (CLUSTER | {"config": "x.yaml"}, "config apply"),
        (CLUSTER | {"redis": "localhost:6379"}, "expected redis://"),
        (CLUSTER | {"redis": "redis://:hunter2/x@host:1"}, "percent-encoded"),
        (CLUSTER | {"redis": "redis://:hunter2@host:1?db=x"}, "EVENHAND_REDIS"),
        (CLUSTER | {"redis": "redis://:hunter2@host:1?colour=red"}, "EVENHAND_REDIS"),
        (CLUSTER | {"kafka": "user:hunter2@host:1"}, "expected HOST:PORT"),
        (CLUSTER | {"kafka_password": "hunter2"}, "SASL_MECHANISM and EVENHAND_KAFKA_USERNAME"),
        (CLUSTER | {"kafka_ca_file": __file__}, "EVENHAND_KAFKA_TLS=true"),
        (CLUSTER | {"kafka_ca_file": __file__, "kafka_tls": True}, "valid PEM"),
        (CLUSTER | {"redis_ca_file": __file__}, "rediss://"),
        ({"webhook_url": "hooks/hunter2"}, "expected http://"),
        ({"admin_token": "hunter2 é"}, "EVENHAND_ADMIN_TOKEN.*ASCII"),
        ({"engine": "sparkk://host/;token=hunter2"}, "EVENHAND_ENGINE.*nothing for DuckDB"),
        ({"api_key": ""}, "EVENHAND_API_KEY"),
    ],
)
def test_a_bad_setting_is_named_and_its_secret_is_not(options, message):
    with pytest.raises(InvalidInput, match=message) as error:
        Settings.load(**options)
    assert "hunter2" not in str(error.value)


def test_a_spawned_process_gets_the_same_settings_whatever_it_inherits(monkeypatch):
    settings = Settings.load(**CLUSTER, api_key="k", drain_s=0.5, kafka_tls=True, data_dir="a b")
    inherited = {"EVENHAND_WORKERS": "9", "EVENHAND_ADMIN_TOKEN_FILE": os.devnull}
    for name, value in (inherited | settings.environ()).items():
        monkeypatch.setenv(name, value)
    assert Settings.load().model_dump() == settings.model_dump()


def test_the_admin_token_is_generated_once_for_its_owner_alone(tmp_path):
    settings = Settings.load(data_dir=tmp_path / "new")
    assert settings.find_admin_token() is None
    token = settings.with_admin_token().admin_token
    assert settings.with_admin_token().admin_token == token
    assert settings.find_admin_token() == token.get_secret_value()
    assert stat.S_IMODE(settings.admin_token_path.stat().st_mode) == 0o600
