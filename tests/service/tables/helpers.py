"""Sending events to a real server, and waiting for its report."""

import time
from datetime import datetime

from tests.support.waiting import eventually


def send(server, events):
    for start in range(0, len(events), 5000):
        reply = server.client.post("/v1/events", json={"events": events[start : start + 5000]})
        assert reply.status_code == 202, reply.text


def exposure(unit, experiment, arm, **more):
    phase = experiment and 1
    return {"type": "exposure", "unit": unit, "experiment": experiment, "phase": phase, "arm": arm, **more}


def settled_report(server, experiment):
    """The report on all that an embedded server has acknowledged."""
    asked_s = time.time()

    def current():
        report = server.admin.get(f"/v1/experiments/{experiment}/results").json()
        times = (report["as_of"], report["exploratory_as_of"] or report["as_of"])
        whole = report["complete"] and not report["pending"]
        return whole and all(datetime.fromisoformat(each).timestamp() > asked_s for each in times) and report

    return eventually(current, timeout_s=60)
