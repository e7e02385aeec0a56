"""Runs the demo: a server in a temporary directory, the simulated traffic, and the printed reports."""

import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from evenhand.errors import InvalidInput
from evenhand_service.cli.output import say
from evenhand_service.cli.results import print_report
from evenhand_service.dashboard.session_tokens import fresh_link
from evenhand_service.demo.driver import Driver
from evenhand_service.demo.simulation import FADING, FIRST_DAY, LATER_DAYS, TRUTH, USERS
from evenhand_service.runtime.settings import Settings
from evenhand_service.serving import node


def run_demo(port: int | None, *, keep_serving: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="evenhand-demo-") as directory:
        # Not from the environment, whose variables may name a real cluster, archive or webhook.
        settings = Settings.model_construct(
            data_dir=Path(directory), port=port or _free_port(), log_level="error"
        ).with_admin_token()
        errors: list[Exception] = []
        finished = threading.Event()
        progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
        )

        def simulate() -> None:
            try:
                _simulate(settings, progress, keep_serving)
                finished.set()
            except Exception as error:
                errors.append(error)
            if errors or not keep_serving:
                os.kill(os.getpid(), signal.SIGTERM)

        try:
            # The server takes this thread, since only the main one can handle signals.
            stopped_by = node.serve(settings, started=threading.Thread(target=simulate, daemon=True).start)
        finally:
            progress.stop()
        if stopped_by == signal.SIGINT and not finished.is_set():
            raise KeyboardInterrupt  # Ctrl-C stopped the server, so the simulation's error is expected.
        if errors:
            raise InvalidInput(f"The demo stopped early: {errors[0]}")


def _simulate(settings: Settings, progress: Progress, keep_serving: bool) -> None:
    url = f"http://127.0.0.1:{settings.port}"
    say(f"Sending the requests of {USERS:,} simulated users to {url}.", err=True)
    headers = {"Authorization": f"Bearer {settings.find_admin_token()}", "Evenhand-Author": "demo"}
    with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client, progress:
        reports = Driver(client).run(progress)
    for report in reports:
        say()
        print_report(report)
    say("\nThe true effects, which Evenhand was not told:")
    for name, effect in TRUTH.items():
        say(f"  {name:<17} clicks {effect.clicks:>+4.0%}   latency {effect.latency:>+4.0%}")
    say(f"  {FADING:<17} clicks {FIRST_DAY:>+4.0%} in a user's first day, and {LATER_DAYS:+.0%} after")
    if keep_serving:
        options = shlex.join(["--url", url, "--data-dir", str(settings.data_dir)])
        say(
            f"\nStill serving. Ctrl-C stops it and deletes its data. The API is described at {url}/docs. Try:"
        )
        say(f"""  curl {url}/v1/assign -d '{{"unit": "user-7"}}'""")
        say(f"  {shlex.quote(sys.argv[0])} results two-tower --by country {options}")
        say(f"  {shlex.quote(sys.argv[0])} results {FADING} --by days_since_exposure {options}")
        say(f"  {shlex.quote(sys.argv[0])} explain user-7 {options}")
        say(f"  {shlex.quote(sys.argv[0])} dashboard {options}")
        link = fresh_link(url, settings.find_admin_token() or "")
        say(f"\nThe dashboard (for ten minutes, this link signs in):\n  {link}")


def _free_port() -> int:
    try:
        probe = socket.create_server(("127.0.0.1", Settings.model_fields["port"].default))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])
