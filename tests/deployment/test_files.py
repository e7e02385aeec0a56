"""The deployment files, as their own tools read them."""

import re
import tomllib
from itertools import product

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from evenhand_service.runtime.settings import Settings, variable
from evenhand_service.serving.worker import UVICORN_OPTIONS
from tests.deployment.compose import SECRETS, compose_config, instructions, services
from tests.deployment.monitoring import read_yaml
from tests.support.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_secret_to_fall_back_on(secret):
    done = compose_config(SECRETS | {secret: ""})
    assert done.returncode != 0
    assert secret in done.stderr


def test_only_the_proxy_is_published_until_a_profile_is_chosen():
    assert [name for name, service in services().items() if "ports" in service] == ["proxy"]
    assert services("grafana").keys() - services().keys() == {"grafana", "prometheus"}


def test_every_port_is_on_loopback_and_every_mounted_file_exists():
    for service in services("*").values():
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or ((ROOT / volume["source"]).exists() and volume["read_only"])


def test_every_variable_that_compose_and_the_image_set_is_a_setting():
    text = (ROOT / "docker-compose.yml").read_text() + (ROOT / "Dockerfile").read_text()
    assert set(re.findall(r"EVENHAND_\w+", text)) <= set(map(variable, Settings.model_fields))


def test_the_proxy_closes_an_idle_connection_before_the_server_does():
    proxy = read_yaml(ROOT / "config/proxy.yml")["http"]
    transport = proxy["serversTransports"][proxy["services"]["evenhand"]["loadBalancer"]["serversTransport"]]
    idle_s = int(transport["forwardingTimeouts"]["idleConnTimeout"].removesuffix("s"))
    assert 0 < idle_s < UVICORN_OPTIONS["timeout_keep_alive"]


def test_every_setting_is_documented():
    documented = set(re.findall(r"`(EVENHAND_\w+)`", (ROOT / "docs/deployment.md").read_text()))
    assert set(map(variable, Settings.model_fields)) <= documented


def test_the_image_runs_as_a_numbered_user_other_than_root():
    assert int(instructions("USER")[-1]) > 0


def test_the_build_context_holds_all_that_the_wheel_needs():
    sent = set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {package.split("/")[0] for package in packages} | {PROJECT["project"]["readme"]} <= sent


def test_the_lock_pins_every_dependency_and_names_no_host_or_path():
    pins = [Requirement(line) for line in (ROOT / "requirements.lock").read_text().splitlines()]
    assert all(pin.url is None and str(pin.specifier).startswith("==") for pin in pins)
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["dev"], *extras["spark"]]
    listed.remove("evenhand[spark]")
    for wanted in map(Requirement, listed):
        found = [pin for pin in pins if canonicalize_name(pin.name) == canonicalize_name(wanted.name)]
        assert found, f"{wanted.name} is not locked: run `make lock`"
        for system, machine in product(("linux", "darwin"), ("x86_64", "aarch64", "arm64")):
            where = {"sys_platform": system, "platform_machine": machine}
            if not wanted.marker or wanted.marker.evaluate(where):
                used = [pin for pin in found if not pin.marker or pin.marker.evaluate(where)]
                assert all(str(pin.specifier).removeprefix("==") in wanted.specifier for pin in used)
