"""Configures logging for every process: text or JSON, with the request's id, and with secrets redacted."""

import json
import logging
import os
import re
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

FORMAT_VARIABLE, LEVEL_VARIABLE = "FLEETOPS_LOG_FORMAT", "FLEETOPS_LOG_LEVEL"
CHOICES = {FORMAT_VARIABLE: ("text", "json"), LEVEL_VARIABLE: ("warning", "info")}
SECRET = re.compile(
    r"""(?<=fo_[0-9a-f]{10})[\w-]{20,}  # an API key, after its id
    | \b[0-9a-f]{48}\b                  # a replica's key
    | \bhf_[A-Za-z0-9]{20,}
    | (?<=://)[^\s/:@]*:[^\s/]+(?=@)
    | (?<=password=)[^\s&'"]+
    | (?<=[Bb]earer\ )[^\s'"]{16,}""",
    re.VERBOSE,
)
# These loggers handle request bodies, so the text of their exceptions could quote a prompt.
LOGGERS_WITH_PROMPTS = ("serving.router", "aiohttp")

request_id: ContextVar[str] = ContextVar("request_id", default="")


def setting_of(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower() or CHOICES[variable][0]


def request_fields(request: bytes, **fields: object) -> dict[str, Any]:
    """The `extra` argument of a log call about a request."""
    return {"fields": {"request_id": request.decode(), **fields}}


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"request_id": request_id.get()} if request_id.get() else {}
        fields |= getattr(record, "fields", {})
        message, trace = (SECRET.sub("[secret]", text) for text in (record.getMessage(), _traceback(record)))
        if setting_of(FORMAT_VARIABLE) == "json":
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            line |= {"message": message, **fields} | ({"exception": trace} if trace else {})
            return json.dumps(line, default=str)
        details = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time} {record.levelname} {record.name}: {message}{details}\n{trace}".rstrip()


def _traceback(record: logging.LogRecord) -> str:
    if not record.exc_info or (error := record.exc_info[1]) is None:
        return ""
    if record.name.startswith(LOGGERS_WITH_PROMPTS):
        return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    return "".join(traceback.format_exception(error))


def configure(*_: object, **__: object) -> None:
    """Sets up logging. It ignores the arguments that Django and Celery pass to their hooks."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("serving", "fleetops"):
        logging.getLogger(package).setLevel("INFO" if setting_of(LEVEL_VARIABLE) == "info" else "WARNING")
    for always_info in ("serving.node", "serving.engine", "fleetops.supervisor"):
        logging.getLogger(always_info).setLevel(logging.INFO)
    # These warn of each retry and each failed login, which the commands and the audit log report already.
    logging.getLogger("huggingface_hub").propagate = False
    logging.getLogger("axes").setLevel(logging.ERROR)
    # A full disk must not turn every line into a traceback.
    logging.raiseExceptions = False
