"""`evenhand serve` and `evenhand consume` as processes. Keyword arguments are settings."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

from evenhand_service.runtime.settings import variable
from tests.support.process import Process, free_port

EVENHAND = Path(sys.executable).with_name("evenhand")
ADMIN_TOKEN = "test-admin-token"
_WITHOUT_PANDAS = {"PYTHONPATH": str(Path(__file__).with_name("without_pandas"))}


def _as_installed(arguments, variables):
    """Only the Spark extra brings pandas. Arrow loads it wherever it is, and takes other paths then."""
    return (
        variables
        if "--engine" in arguments or "EVENHAND_ENGINE" in variables
        else _WITHOUT_PANDAS | variables
    )


def evenhand(*arguments, status=0, **variables):
    """Runs a command, which must end with this status and no traceback."""
    command = [EVENHAND, *map(str, arguments)]
    environment = os.environ | _as_installed(arguments, variables)
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
    return done


def _environment(arguments, settings):
    variables = {variable(name): str(value) for name, value in settings.items() if value is not None}
    return _as_installed(arguments, variables)


class Server(Process):
    """Ready once it answers /healthz. `admin` and `client` are HTTP clients with the right credentials."""

    def __init__(self, data_dir, *arguments, **settings):
        self.data_dir = data_dir
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        settings = {"data_dir": data_dir, "port": self.port, "admin_token": ADMIN_TOKEN} | settings
        self.admin = self._client(settings["admin_token"])
        self.client = self._client(settings.get("api_key"))
        super().__init__(
            [EVENHAND, "serve", *arguments], f"{data_dir}.log", env=_environment(arguments, settings)
        )

    def _client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Plain HTTP on loopback: `verify` would only spend time on loading certificates.
        return httpx.Client(base_url=self.url, headers=headers, timeout=30, trust_env=False, verify=False)

    def ready(self):
        try:
            return self.client.get("/healthz").is_success
        except httpx.TransportError:
            return False

    def apply(self, text):
        response = self.admin.put("/v1/config", content=text, headers={"Content-Type": "application/yaml"})
        assert response.is_success, response.text
        return response.json()

    def __exit__(self, *_):
        self.kill()
        self.admin.close()
        self.client.close()


class Consumer(Process):
    def __init__(self, data_dir, *arguments, **settings):
        self.data_dir = data_dir
        environment = _environment(arguments, {"data_dir": data_dir} | settings)
        super().__init__([EVENHAND, "consume", *arguments], f"{data_dir}.log", env=environment)
