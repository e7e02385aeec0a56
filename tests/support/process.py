"""A child process that tests start, kill, freeze and start again."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from secrets import randbelow

from tests.support.waiting import eventually

_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_handed_out = set()


def free_port():
    """A port below those of outgoing connections, so that it stays free while its server is down."""
    while True:
        # Each of pytest's workers has ports of its own.
        port = 15_000 + randbelow(17_000) // _WORKERS * _WORKERS + _WORKER
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """Leads its own process group, so that a signal reaches its children too. `with` starts and kills it."""

    def __init__(self, command, log_path, *, env=None, cwd=None):
        self.command = [str(word) for word in command]
        self.log_path = Path(log_path)
        self.env = env or {}
        self.cwd = cwd
        self._child = None

    def ready(self):
        return True

    def start(self, *, wait=True):
        assert not self.running, "it is already running"
        self.kill()
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("EVENHAND_")}
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | self.env,
                cwd=self.cwd,
                start_new_session=True,
            )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self):
        try:
            eventually(lambda: not self.running or self.ready(), timeout_s=120)
            assert self.running, f"it exited with {self._child.returncode}"
        except BaseException as error:
            self.kill()
            error.add_note(f"{self.log_path} ends:\n{self.log[-4000:]}")
            raise
        return self

    @property
    def pid(self):
        return self._child.pid

    @property
    def running(self):
        return self._child is not None and self._child.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait(self, timeout_s=60):
        return self._child.wait(timeout_s)

    def stop(self, timeout_s=60):
        """SIGTERM to the leader alone, as an orchestrator sends it. Returns the exit code."""
        self._child.terminate()
        return self.wait(timeout_s)

    def kill(self):
        if self._child:
            self._signal_group(signal.SIGKILL)
            self._child.wait()
            self._child = None

    def freeze(self):
        self._signal_group(signal.SIGSTOP)

    def thaw(self):
        self._signal_group(signal.SIGCONT)

    def restart(self, *, wait=True):
        self.kill()
        return self.start(wait=wait)

    def _signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def __enter__(self):
        return self if self.running else self.start()

    def __exit__(self, *_):
        self.kill()
