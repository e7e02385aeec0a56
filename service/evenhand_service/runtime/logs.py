"""Logging to standard error, one record a line, with secrets redacted.

Records are JSON unless standard error is a terminal. Fields passed as `extra=` become keys.
"""

import json
import logging
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime

from evenhand_service.runtime.settings import Settings

_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*(?=@)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# These log every attempt to reach a server that is down, and whole URLs. Our own code reports the outcome.
_LIBRARY_LEVELS = {"aiokafka": logging.CRITICAL, "httpx": logging.WARNING, "httpcore": logging.WARNING}


class Formatter(logging.Formatter):
    def __init__(self, secrets: Iterable[str], *, as_json: bool) -> None:
        super().__init__()
        # An exception often quotes a value with repr. Longest first, since one secret may hold another.
        spellings = {spelling for secret in secrets for spelling in (secret, repr(secret)[1:-1])}
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        message = self._redact(record.getMessage())
        trace = self._redact(self.formatException(record.exc_info)) if record.exc_info else ""
        extra = {
            key: value if isinstance(value, int | float) else self._redact(str(value))
            for key, value in vars(record).items()
            if key not in _NOT_EXTRA
        }
        if self._as_json:
            fields = {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "pid": record.process,
                "message": message,
            }
            return json.dumps(extra | fields | ({"exception": trace} if trace else {}))
        pairs = "".join(f" {key}={value}" for key, value in extra.items())
        lines = [f"{time.astimezone():%H:%M:%S} {record.levelname:<7} {message}{pairs}", *trace.splitlines()]
        return "\n".join(_CONTROL.sub(lambda match: repr(match[0])[1:-1], line) for line in lines)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _URL_CREDENTIALS.sub("***", text)


def configure(settings: Settings) -> None:
    """Send this process's logs, warnings and uncaught exceptions through one redacting handler."""
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(settings.secret_values(), as_json=as_json))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name, level in _LIBRARY_LEVELS.items():
        logging.getLogger(name).setLevel(logging.INFO if settings.log_level == "debug" else level)
    sys.excepthook = lambda *caught: logging.getLogger(__name__).critical("Crashed", exc_info=caught)
