"""Logs through the standard library, or through structlog where the application has configured that."""

import logging
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

LOGGER_NAME = "eventproc"


@dataclass(frozen=True)
class Logger:
    """Never raises: a closed stdout or a full disk must not stop a checkpoint."""

    bound: dict[str, object]

    def bind(self, **values: object) -> "Logger":
        return Logger(self.bound | values)

    def info(self, event: str, **values: object) -> None:
        self._log(logging.INFO, event, values)

    def warning(self, event: str, **values: object) -> None:
        self._log(logging.WARNING, event, values)

    def error(self, event: str, **values: object) -> None:
        self._log(logging.ERROR, event, values)

    def _log(self, level: int, event: str, values: dict[str, object]) -> None:
        with suppress(Exception):
            # Whoever has configured it has imported it. Nobody else need wait for that import.
            is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
            if is_configured and is_configured():
                _to_structlog(level, event, self.bound | values)
            else:
                with_fields(LOGGER_NAME, level, event, self.bound | values)


def with_fields(logger_name: str, level: int, event: str, fields: dict[str, Any]) -> None:
    """Log through the standard library, with the fields both in the message and in `record.eventproc`."""
    # Not looked up at import, since dictConfig disables the loggers that exist when it is called.
    logger = logging.getLogger(logger_name)
    if logger.isEnabledFor(level):
        exc_info = fields.pop("exc_info", None)
        # The fields are an argument, so that error trackers group the records by their event.
        details = "".join(f" {name}={value!r}" for name, value in fields.items())
        template = event.replace("%", "%%") + "%s"
        logger.log(level, template, details, exc_info=exc_info, extra={"eventproc": fields}, stacklevel=4)


def _to_structlog(level: int, event: str, fields: dict[str, Any]) -> None:
    import structlog

    processors = structlog.get_config()["processors"]
    if "exc_info" in fields and any(isinstance(each, structlog.dev.ConsoleRenderer) for each in processors):
        # This renderer, the default, would print each frame's local variables where rich is installed.
        error = fields.pop("exc_info")
        lines = traceback.format_exception(sys.exception() if error is True else error)
        fields["stack"] = "".join(lines).rstrip()
    getattr(structlog.get_logger(LOGGER_NAME), logging.getLevelName(level).lower())(event, **fields)
