"""Load for the assignment path: many distinct units, with every answer checked.

    locust -f loadtest/locustfile.py --host http://127.0.0.1:8000 --headless -u 50 -r 50 -t 1m

It works with any config, and logs real exposures and events: keep it away from live experiments.
"""

import os
import random
from argparse import ArgumentParser
from typing import Any

from locust import FastHttpUser, constant_throughput, events, task

COUNTRIES = ("US", "DE", "JP")
CLICK_RATE = 0.1
INSIDE = {"assigned", "override"}
OUTSIDE = {"no_experiment", "not_targeted", "missing_unit", "halted", "holdout"}


@events.init_command_line_parser.add_listener
def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--units", type=int, default=1_000_000, help="How many distinct units to draw from")
    parser.add_argument(
        "--pace", type=float, default=0, help="Assignments a second for each user; 0 is flat out"
    )


def error_in(answer: Any) -> str | None:
    """What is wrong with an assignment, if anything."""
    if not isinstance(answer, dict) or "config_version" not in answer or not answer.get("layers"):
        return "the answer has no config_version, or no layers"
    for name, layer in answer["layers"].items():
        expected = OUTSIDE if layer.get("arm") is None else INSIDE
        if layer.get("reason") not in expected or not isinstance(layer.get("params"), dict):
            return f"layer {name} has no params, or a reason that does not fit its arm"
    return None


class Recommender(FastHttpUser):
    def on_start(self) -> None:
        key = os.environ.get("EVENHAND_API_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def wait_time(self) -> float:
        pace = self.environment.parsed_options.pace
        return constant_throughput(pace)(self) if pace else 0

    @task
    def recommend(self) -> None:
        number = random.randrange(self.environment.parsed_options.units)
        unit = f"load-{number}"
        request = {"unit": unit, "attributes": {"country": COUNTRIES[number % len(COUNTRIES)]}}
        with self.post("/v1/assign", request) as reply:
            if reply.status_code != 200:
                reply.failure(f"status {reply.status_code}")
            elif error := error_in(reply.json()):
                reply.failure(error)
        if random.random() < CLICK_RATE:
            with self.post("/v1/events", {"events": [{"type": "click", "unit": unit}]}) as reply:
                if reply.status_code != 202 or reply.json() != {"accepted": 1}:
                    reply.failure(f"the click was not accepted: status {reply.status_code}")

    def post(self, path: str, body: object) -> Any:
        return self.client.post(path, json=body, headers=dict(self.headers), catch_response=True)
