"""Runs docker-compose.yml's own commands and variables as local processes.

Only what a container would supply is translated: `service:port` becomes a free port on loopback, and a
mounted path becomes a local one.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.kafka import Broker
from tests.support.process import Process, free_port
from tests.support.programs import ROOT, program

SECRETS = {"EVENHAND_API_KEY": "compose-api-key", "EVENHAND_ADMIN_TOKEN": "compose-admin-token"}
BIN = Path(sys.executable).parent


def compose_config(variables, *options):
    """What `docker compose config` makes of the file. It needs no Docker engine."""
    command = [program("docker-compose"), "--env-file", "/dev/null", *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)


def services(*profiles, **variables):
    done = compose_config(SECRETS | variables, *(f"--profile={profile}" for profile in profiles))
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(keyword):
    """The arguments of each such instruction in the Dockerfile's last stage."""
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").rpartition("FROM ")[2]
    return re.findall(rf"^{keyword} (.*)", stage, re.MULTILINE)


class LocalCompose:
    def __init__(self, directory, **variables):
        self.services = services("*", **variables)
        self._directory = directory
        self._ports = defaultdict(free_port)

    def port(self, name, inside):
        return self._ports[name, int(inside)]

    def localise(self, name, text):
        """`text` as the service `name` must see it here."""
        text = self._on_loopback(text)
        mounts = {each["target"]: each for each in self.services[name].get("volumes", ())}
        targets = rf"(?<![\w/])({'|'.join(map(re.escape, mounts))})"
        return re.sub(targets, lambda match: str(self._mounted(mounts[match[0]])), text) if mounts else text

    def _on_loopback(self, text):
        addresses = rf"\b({'|'.join(self.services)}):(\d+)"
        return re.sub(addresses, lambda match: f"127.0.0.1:{self.port(*match.groups())}", text)

    def _mounted(self, volume):
        source = Path(volume["source"])
        local = self._directory / "volumes" / source.name
        if volume["type"] == "volume":
            local.mkdir(parents=True, exist_ok=True)
        elif source.is_file():
            local.parent.mkdir(parents=True, exist_ok=True)
            local.write_text(self._on_loopback(source.read_text()))
        else:
            return source
        return local

    def environment(self, name):
        service = self.services[name]
        variables = service.get("environment", {})
        if "build" in service:
            image = dict(line.split("=") for line in instructions("ENV") if line.startswith("EVENHAND_"))
            variables = image | variables
            port = self.port(name, variables["EVENHAND_PORT"])
            variables |= {"EVENHAND_HOST": "127.0.0.1", "EVENHAND_PORT": str(port)}
            if not any(each["target"] == variables["EVENHAND_DATA_DIR"] for each in service["volumes"]):
                variables["EVENHAND_DATA_DIR"] = str(self._directory / name)
        return {key: self.localise(name, value) for key, value in variables.items()}

    def process(self, name, *more):
        service, environment = self.services[name], self.environment(name)
        if name == "kafka":
            # The image turns KAFKA_A_B into the property a.b.
            properties = {
                k.removeprefix("KAFKA_").lower().replace("_", "."): v for k, v in environment.items()
            }
            return Broker(self._directory / name, self.port(name, 9092), properties)
        command = [self.localise(name, word) for word in service["command"]]
        if name == "redis":
            command = [
                program(command[0]),
                *command[1:],
                "--bind",
                "127.0.0.1",
                "--port",
                self.port(name, 6379),
            ]
        elif name == "proxy":
            command = [program("traefik"), *command]
        else:
            [entrypoint] = json.loads(*instructions("ENTRYPOINT")) if "build" in service else [name]
            command = [BIN / entrypoint, *command]
        return Process(
            [*command, *more], self._directory / f"{name}.log", env=environment, cwd=self._directory
        )

    def healthy(self, name):
        """By the Dockerfile's own check."""
        [check] = instructions("HEALTHCHECK")
        python, *arguments = json.loads(check.partition(" CMD ")[2])
        done = subprocess.run([BIN / python, *arguments], env=self.environment(name), capture_output=True)
        return done.returncode == 0
