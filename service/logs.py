"""One JSON object a line, on stderr. Pass ids as `extra={"job": ...}`."""

import json
import logging
from datetime import UTC, datetime

FIELDS = ("job", "attempt", "tenant", "worker", "method", "path", "status", "milliseconds")

log = logging.getLogger("qatforge.service")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    log.setLevel(level)
    queue_log = logging.getLogger("dbos")
    queue_log.handlers = [handler]
    queue_log.propagate = False
    queue_log.setLevel(logging.WARNING)
