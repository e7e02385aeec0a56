"""Flagr, the fastest peer, at its best settings and with the same experiments. Its binary is passed in."""

import json
import secrets
from pathlib import Path

from loadtest.bench import wrk
from loadtest.bench.rig import EXPERIMENTS, UNITS, attributes_of, unit_id
from tests.support.process import Process, free_port, listens

_OFF = ("PPROF", "MIDDLEWARE_VERBOSE_LOGGER", "MIDDLEWARE_GZIP", "EVAL_DEBUG", "EVAL_LOGGING", "CORS")


class Flagr(Process):
    """With `kafka` it records every evaluation there, in `topic`."""

    def __init__(self, binary: Path, scratch: Path, layers: int, kafka: str = "", topic: str = "") -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = scratch / f"flags-{secrets.token_hex(4)}.json"
        flags.write_text(
            json.dumps({"Flags": [_flag(number, bool(kafka)) for number in range(1, layers + 1)]})
        )
        environment = {f"FLAGR_{feature}_ENABLED": "false" for feature in _OFF} | {
            "HOST": "127.0.0.1",
            "PORT": str(self.port),
            "GOGC": "800",
            "FLAGR_DB_DBDRIVER": "json_file",
            "FLAGR_DB_DBCONNECTIONSTR": str(flags),
        }
        if kafka:
            environment |= {
                "FLAGR_RECORDER_ENABLED": "true",
                "FLAGR_RECORDER_KAFKA_BROKERS": kafka,
                "FLAGR_RECORDER_KAFKA_VERSION": "2.8.0",
                "FLAGR_RECORDER_KAFKA_TOPIC": topic,
                "FLAGR_RECORDER_KAFKA_VERBOSE": "false",
            }
        super().__init__([binary.absolute()], flags.with_suffix(".log"), env=environment, cwd=scratch)

    def ready(self) -> bool:
        return listens(self.port)


def load(scratch: Path, layers: int) -> wrk.Load:
    """Flagr answers 200 for an unknown flag, so each reply must name a variant of the last one."""
    entities = (
        {"entityID": unit, "entityContext": attributes_of(unit)} for unit in map(unit_id, range(UNITS))
    )
    if layers == 1:
        path, bodies = "/api/v1/evaluation", (entity | {"flagID": 1} for entity in entities)
    else:
        path = "/api/v1/evaluation/batch"
        bodies = ({"entities": [entity], "flagIDs": [*range(1, layers + 1)]} for entity in entities)
    return wrk.Load(
        path, wrk.write_bodies(scratch / f"flagr-{layers}", bodies), 200, f'"variantKey":"exp-{layers}-'
    )


def _flag(number: int, recorded: bool) -> dict[str, object]:
    """A layer is a flag, with a variant for each arm of each experiment."""
    keys = [f"exp-{number}-{each}-{arm}" for each in range(EXPERIMENTS) for arm in ("control", "treatment")]
    variants = {100 * number + index: key for index, key in enumerate(keys)}
    segment = {
        "ID": number,
        "RolloutPercent": 100,
        "Constraints": [{"Property": "country", "Operator": "IN", "Value": '["US", "DE"]'}],
        "Distributions": [
            {"VariantID": variant, "VariantKey": key, "Percent": 100 // len(keys)}
            for variant, key in variants.items()
        ],
    }
    return {
        "ID": number,
        "Key": f"layer-{number}",
        "Enabled": True,
        "DataRecordsEnabled": recorded,
        "Variants": [
            {"ID": variant, "Key": key, "Attachment": {"model": "new"}} for variant, key in variants.items()
        ],
        "Segments": [segment],
    }
