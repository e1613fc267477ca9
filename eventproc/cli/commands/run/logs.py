"""`--log-level` and `--log-format`: sends all that the process logs through one handler on stderr."""

import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

import structlog

from eventproc.cli.arguments import Args, UsageError, setting
from eventproc.cli.output import LogHandler, log_to_stderr, note
from eventproc.model.logger import LOGGER_NAME, with_fields
from eventproc.model.timing import clock

LEVELS = "debug", "info", "warning", "error", "critical"
FORMATS = "text", "json"

#: Below a warning, these log each request to a server, some with its credentials.
_CHATTY = "aiokafka", "azure", "boto3", "botocore", "httpcore", "httpx", "urllib3"
_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "eventproc"}
#: The handler does the work of these structlog processors. Some of them would show local variables.
_REPLACED_KINDS = (
    structlog.processors.TimeStamper,
    structlog.processors.EventRenamer,
    structlog.processors.ExceptionRenderer,
    structlog.processors.ExceptionPrettyPrinter,
)
_REPLACED = structlog.processors.add_log_level, structlog.stdlib.add_logger_name
#: How long a line waits for its turn, since the worker that is writing may be frozen.
_MAX_WAIT = 1.0


class Logs:
    def __init__(self, args: Args) -> None:
        level, form = _choice(args, "log_level", LEVELS), _choice(args, "log_format", FORMATS)
        self.json = form == "json"
        self._level = logging.getLevelNamesMapping()[level.upper()] if level else None
        self._handler = _JsonHandler() if self.json else LogHandler()
        self._handler.setLevel(self._level or logging.NOTSET)
        self._replaced = _ReplacedHandlers()
        self._handler.addFilter(self._replaced)

    def before_import(self) -> None:
        if self.json or self._level:
            logging.getLogger().setLevel(logging.INFO)
            self.apply()

    def apply(self) -> None:
        """Call it after the target's import, which may have set up logging in its own way."""
        if not (self.json or self._level):
            log_to_stderr(logging.INFO)
            return
        root, ours = logging.getLogger(), logging.getLogger(LOGGER_NAME)
        named = [each for each in root.manager.loggerDict.copy().values() if isinstance(each, logging.Logger)]
        for logger in root, *named:
            consoles = list(filter(_is_console, logger.handlers))
            for handler in consoles:
                logger.removeHandler(handler)
                self._replaced.of.setdefault(logger, []).append(handler)
            if logger is root or (consoles and not logger.propagate):
                logger.addHandler(self._handler)
        ours.disabled = False  # by a dictConfig
        if self._level:
            root.setLevel(self._level)
            ours.setLevel(self._level)
        for logger in map(logging.getLogger, _CHATTY):
            logger.setLevel(logger.level or logging.WARNING)
        logging.lastResort = self._handler
        logging.captureWarnings(True)
        _route_structlog(any_level=self._level is not None)
        if self.json:
            _log_uncaught_errors(self._handler)


class _ReplacedHandlers:
    """Their filters may hide secrets, so they still run, on the records that would have reached them."""

    def __init__(self) -> None:
        self.of: dict[logging.Logger, list[logging.Handler]] = {}

    def filter(self, record: logging.LogRecord) -> Any:
        verdicts: list[tuple[bool, bool]] = []
        logger = logging.getLogger(record.name) if self.of else None
        while logger:
            for handler in self.of.get(logger, ()):
                verdict: object = handler.filter(record)
                record = verdict if isinstance(verdict, logging.LogRecord) else record  # from Python 3.12
                verdicts.append((record.levelno >= handler.level, bool(verdict)))
            logger = logger.parent if logger.propagate else None
        # One that takes it is enough. Those whose level it is below have a say only if there are no others.
        _, taken = max(verdicts, default=(True, True))
        return taken and record


def log_failure(*lines: str) -> None:
    """In place of the command's last words on stderr."""
    if len(lines) > 1 and "Traceback (most recent call last):" in "".join(lines):
        event, fields = "the command failed", {"exception": "\n".join(lines)}
    else:
        event, fields = "\n".join(lines).removeprefix("eventproc: "), {}
    logging.getLogger(LOGGER_NAME).critical("%s", event, extra=fields)


def _choice(args: Args, name: str, known: tuple[str, ...]) -> str:
    if (value := (setting(args, name) or "").lower()) and value not in known:
        raise UsageError(f"EVENTPROC_{name.upper()} must be one of {', '.join(known)}")
    return value


def _is_console(handler: logging.Handler) -> bool:
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    stream = getattr(getattr(handler, "console", None), "file", None)  # rich's handler has its stream there
    return (getattr(handler, "stream", stream) or handler) in streams


def _route_structlog(*, any_level: bool) -> None:
    """The application's own processors stay, since they may add context or hide secrets."""
    config = structlog.get_config()
    processors = config["processors"]
    kept = [each for each in processors[:-1] if not (isinstance(each, _REPLACED_KINDS) or each in _REPLACED)]
    if isinstance(processors, list):
        processors[:] = [*kept, _to_logging]  # for the loggers that have cached this list
    structlog.configure([*kept, _to_logging], logger_factory=structlog.stdlib.LoggerFactory())
    if any_level and config["wrapper_class"].__name__.startswith("BoundLoggerFiltering"):
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET))


def _to_logging(wrapped: object, method: str, fields: Any) -> NoReturn:
    level = logging.getLevelNamesMapping().get(method.upper(), logging.INFO)
    if method == "exception":
        level = logging.ERROR
        fields.setdefault("exc_info", True)
    event = str(fields.pop("event", ""))
    if arguments := fields.pop("positional_args", None):
        with suppress(TypeError, ValueError):
            event %= arguments
    with_fields(getattr(wrapped, "name", "root"), level, event, fields)
    raise structlog.DropEvent


def _log_uncaught_errors(handler: logging.Handler) -> None:
    """Python would print them as text."""

    def log(level: int, event: str, error: BaseException | None, **fields: object) -> None:
        with_fields(LOGGER_NAME, level, event, fields | {"exc_info": error})

    def in_thread(caught: threading.ExceptHookArgs) -> None:
        if caught.exc_type is not SystemExit:
            name = caught.thread and caught.thread.name
            log(logging.ERROR, "uncaught exception in a thread", caught.exc_value, thread=name)

    def in_handler(self: logging.Handler, record: logging.LogRecord) -> None:
        """Past the loggers, which would call the failed handler again."""
        event = f"{type(self).__name__} cannot log a record"
        place = record.pathname, record.lineno
        handler.handle(logging.LogRecord(LOGGER_NAME, logging.ERROR, *place, event, None, sys.exc_info()))

    logging.Handler.handleError = in_handler  # type: ignore[method-assign]
    threading.excepthook = in_thread
    sys.excepthook = lambda _, error, __: log(logging.CRITICAL, "uncaught exception", error)
    sys.unraisablehook = lambda it: log(logging.ERROR, it.err_msg or "exception ignored", it.exc_value)


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = ", ".join(f"{json.dumps(name)}: {_encoded(value)}" for name, value in _fields(record).items())
        with _turn_to_write():
            note(f"{{{line}}}")


def _fields(record: logging.LogRecord) -> dict[str, object]:
    given = getattr(record, "eventproc", None)
    try:
        # With fields, the only argument is their text.
        event = record.getMessage() if given is None else record.msg % ""
    except Exception:  # the arguments do not fit the message
        event = _text(record.msg)
    fields: dict[str, object] = {
        "timestamp": f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        "level": record.levelname.lower(),
        "logger": record.name,
        "event": event,
        "pid": record.process,
    }
    if record.exc_info and record.exc_info[1] is not None:
        fields["exception"] = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    if record.stack_info:
        fields["stack"] = record.stack_info
    extra = {name: value for name, value in vars(record).items() if name not in _RECORD_FIELDS}
    for name, value in (extra | (given if isinstance(given, dict) else {})).items():
        fields[f"{name}_" if name in fields else str(name)] = value
    return fields


def _encoded(value: object) -> str:
    try:
        return json.dumps(value, default=_text, allow_nan=False)
    except Exception:  # such as a cycle, a NaN or a key that is no string
        return json.dumps(_text(value))


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


@contextmanager
def _turn_to_write() -> Iterator[None]:
    """Workers share stderr, and a pipe keeps a write whole only up to 4 KiB."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    give_up_at = clock() + _MAX_WAIT
    with suppress(OSError):  # not every kind of file can be locked
        while clock() < give_up_at:
            with suppress(BlockingIOError):
                fcntl.lockf(2, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.001)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.lockf(2, fcntl.LOCK_UN)
