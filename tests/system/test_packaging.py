"""The two distributions: where they install, and the client against a server at both ends of its range."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import PathDistribution
from pathlib import Path
from zipfile import Path as ZipPath

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from uv import find_uv_bin

from tests.assignment.client.world import CONFIG
from tests.support.evenhand import Server
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually

CLIENT = ROOT / "assignment"
PROJECT = tomllib.loads((CLIENT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
# The Dockerfile's base image has a newer glibc than these.
LINUX = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28"]
MACOS = ["x86_64-apple-darwin", "aarch64-apple-darwin"]
WINDOWS = ["x86_64-pc-windows-msvc"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    """Runs uv on pip's index. Unlike pip, it applies another platform's environment markers."""
    settings = dict(
        line.split("=", 1) for line in run(sys.executable, "-m", "pip", "config", "list").splitlines()
    )
    environment = os.environ | {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "true"}
    for section in ("global", "install", ":env:"):
        if index := settings.get(f"{section}.index-url"):
            environment["UV_DEFAULT_INDEX"] = index.strip("'")
    return lambda *arguments, **options: run(find_uv_bin(), *arguments, env=environment, **options)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("wheels"))
    return {
        name: Path(next(WheelBuilder(str(source)).build(directory=directory, versions=["standard"])))
        for name, source in {"evenhand": ROOT, "evenhand-client": CLIENT}.items()
    }


def distribution(wheel):
    return PathDistribution(next(each for each in ZipPath(wheel).iterdir() if each.name.endswith("-info")))


def resolve(uv, requirements, platform, python, *options):
    """The versions that would be installed, from binary wheels only."""
    target = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    text = "\n".join(map(str, requirements))
    pins = uv("pip", "compile", "-", "--no-header", "--no-annotate", *target, *options, input=text)
    return dict(line.split("==") for line in pins.splitlines() if "==" in line)


def test_the_full_distribution_contains_the_client_and_does_not_require_it(wheels):
    full, client = distribution(wheels["evenhand"]), distribution(wheels["evenhand-client"])
    assert (full.name, client.name, client.version) == ("evenhand", "evenhand-client", full.version)
    assert not [each for each in full.requires if Requirement(each).name.startswith("evenhand")]

    def package(distribution):
        return {(str(file), file.hash.value) for file in distribution.files if file.parts[0] == "evenhand"}

    settings = tomllib.loads((ROOT / "assignment/pyproject.toml").read_text())
    server_only = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["exclude"]
    assert package(client) == {(name, digest) for name, digest in package(full) if name not in server_only}
    assert {"evenhand/py.typed", "evenhand/client/core.py"} <= {name for name, _ in package(client)}
    assert client.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize("platform", LINUX + MACOS)
def test_the_full_distribution_installs_from_wheels_at_the_locked_versions(uv, wheels, platform):
    """On Linux, this is the Dockerfile's install step."""
    lock = ["--constraint", ROOT / "requirements.lock"]
    assert "pyarrow" in resolve(uv, [wheels["evenhand"]], platform, "3.11", *lock)


@pytest.mark.parametrize("python", [OLDEST_PYTHON, "3.14"])
@pytest.mark.parametrize("platform", LINUX + MACOS + WINDOWS)
def test_the_client_installs_from_wheels(uv, wheels, platform, python):
    assert "pydantic-core" in resolve(uv, [wheels["evenhand-client"]], platform, python)


def test_the_client_installs_beside_older_versions_of_the_servers_libraries(uv, wheels):
    others = ["numpy==1.26.*", "redis==5.*", "uvicorn==0.34.*", "fastapi==0.115.*"]
    assert resolve(uv, [wheels["evenhand-client"], *others], LINUX[0], "3.11")["numpy"].startswith("1.26.")


def oldest_python():
    # The variable makes pyenv's shim choose that version.
    shim, environment = program(f"python{OLDEST_PYTHON}"), os.environ | {"PYENV_VERSION": OLDEST_PYTHON}
    return run(shim, "-c", "import sys; print(sys.executable)", env=environment).strip()


@pytest.mark.parametrize("versions", ["lowest", "locked"])
def test_the_client_alone_is_small_and_agrees_with_the_server(uv, wheels, tmp_path, versions):
    if versions == "lowest":
        base = oldest_python()
        pins = [each.partition(",")[0].replace(">=", "==") for each in PROJECT["dependencies"]]
    else:
        base, pins = sys.executable, ["--constraint", ROOT / "requirements.lock"]
    python = tmp_path / "venv/bin/python"
    uv("venv", "--python", base, tmp_path / "venv")
    uv("pip", "install", "--python", python, "--compile-bytecode", wheels["evenhand-client"], *pins)
    assert sum(file.stat().st_size for file in (tmp_path / "venv/lib").rglob("*") if file.is_file()) < 20e6

    with Server(tmp_path / "data").start() as server:
        server.apply(CONFIG)
        script = Path(__file__).with_name("client_program.py")
        calls = json.loads(run(python, "-I", "-W", "error", script, server.url))

        def clicks():
            arms = server.admin.get("/v1/experiments/kept-back/results").json()["arms"]
            return sum(arm["events"]["click"]["count"] for arm in arms.values())

        eventually(lambda: clicks() == len(calls), ignoring=(KeyError, TypeError))
        for call in calls:
            layers = server.client.post("/v1/assign", json=call["assign"]).json()["layers"]
            unset = {"rankers": None, "propensity": None}
            assert call["layers"] == {name: unset | layer for name, layer in layers.items()}
            items = server.client.post("/v1/interleave", json=call["interleave"]).json()["items"]
            assert call["items"] == [[each["item"], each["arm"]] for each in items]
    assert {arm for call in calls for _, arm in call["items"]} == {None, "sparse", "dense"}
    assert {call["layers"]["layout"]["arm"] for call in calls} == {None, "narrow", "wide"}
