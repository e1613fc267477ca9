"""The environment variables of `EventProcessorBuilder.from_env`, and the options that they stand for."""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast, get_args

from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.settings import ProcessorOptions
from eventproc.core.processor.subscription import TopicChoice, several_topics
from eventproc.core.worker.failure_policy import FailurePolicy
from eventproc.core.worker.settings import BalanceBy, LossChoice
from eventproc.model import text_values as text
from eventproc.model.checks import ErrorCollector, check_group
from eventproc.model.configuration_file import read_configuration
from eventproc.model.connection import Compression, checks_of
from eventproc.model.endpoints import check_topic, parse_endpoint
from eventproc.model.errors import ConfigurationError
from eventproc.model.logger import Logger
from eventproc.model.positions import EventPosition
from eventproc.model.retry import RetryOptions
from eventproc.model.security import MECHANISMS, TransportType

DEFAULT_PREFIX = "EVENTPROC_"
#: The options that only a broker has a use for.
BROKER_OPTIONS = "configuration", "credential", "proxy_configuration", "transport_type"
CONNECTION = "connection_string_or_client"


def _as_is(_: str, value: str) -> str:
    return value


def _topics(name: str, value: str) -> TopicChoice:
    with _blaming(name):
        if "," not in value:
            return check_topic(value)
        several_topics(names := [each.strip() for each in value.split(",")], frozenset())
    return names


def _pattern(name: str, value: str) -> re.Pattern[str]:
    try:
        return re.compile(value)
    except re.error as error:
        raise ConfigurationError(f"{name} is not a regular expression, from character {error.pos}") from None


def _initial_position(name: str, value: str) -> EventPosition:
    """Also `group:NAME,FALLBACK`, for a Kafka group's offsets."""
    if not value.lower().startswith("group:"):
        return text.position(name, value)
    group, comma, fallback = value[len("group:") :].rpartition(",")
    if not comma:
        raise ConfigurationError(f"{name} needs a fallback after the group, as in group:NAME,earliest")
    otherwise = text.position(f"the fallback in {name}", fallback.strip())
    return EventPosition.from_kafka_group(check_group(group.strip(), f"the group in {name}"), otherwise)


def _compression(name: str, value: str) -> object:
    codec = text.choice(*get_args(Compression), "none")(name, value)
    return None if codec == "none" else codec


_loss = text.choice(*get_args(LossChoice))

#: Each one's variable is its name in capitals. For a part of an option, the two names are joined.
_OPTIONS: dict[str, text.Parse | dict[str, text.Parse]] = {
    "initial_position": _initial_position,
    "stop_at": text.position,
    "batch": {"max_size": text.count, "max_wait": text.duration},
    "idle_timeout": text.duration,
    "load_balancing": {
        **dict.fromkeys(["interval", "lease_duration", "handoff_timeout"], text.duration),
        "by": text.choice(*get_args(BalanceBy)),
    },
    "checkpoint_interval": text.duration,
    "progress_timeout": text.duration,
    "auto_checkpoint": text.flag,
    "exactly_once": text.flag,
    "mirror_offsets": text.flag,
    "tracing": text.flag,
    "key_concurrency": text.count,
    "rate_limit": text.rate,
    "max_buffered_bytes": text.size,
    "on_data_loss": dict.fromkeys(["deleted", "truncated", "recreated"], _loss),
    "on_failure": {
        "retries": text.count,
        "backoff": text.duration,
        "then": text.choice("park", "defer", "dead_letter", "skip"),
        "dead_letter_topic": _as_is,
        "delays": text.durations,
        "timeout": text.duration,
    },
    "compression": _compression,
    "linger": text.duration,
    "partitioner": text.choice("murmur2", "crc32"),
    "retry": {
        **dict.fromkeys(["timeout", "request_timeout", "backoff", "max_backoff"], text.duration),
        "max_retries": text.count,
    },
    "transport_type": text.choice(*TransportType),
    "proxy_configuration": _as_is,
}
#: The options whose parts are the arguments of a class.
_CLASSES = {"on_failure": FailurePolicy, "retry": RetryOptions}
#: Entries of `configuration`. They override those of the file.
_CONFIGURATION: dict[str, text.Parse] = {
    "client_id": _as_is,
    "sasl_mechanism": text.choice(*MECHANISMS),
    "sasl_plain_username": _as_is,
    "sasl_plain_password": _as_is,
}
#: Spaces and quotes can be part of it.
_PASSWORD = "sasl_plain_password"

SETTINGS = (
    *("log", "topic", "topic_pattern", "group", "store", "configuration"),
    *_CONFIGURATION,
    *(option for option, how in _OPTIONS.items() if not isinstance(how, dict)),
    *(f"{option}_{part}" for option, how in _OPTIONS.items() if isinstance(how, dict) for part in how),
)
_FOR_COMMANDS = "log_level", "log_format", "server", "password", "users", "registry", "codec"
#: Kubernetes sets these for each Service whose name starts like the prefix.
_OF_A_SERVICE = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port(_[0-9]+_(tcp|udp|sctp).*)?)")
_OTHER_NAMES = {
    "bootstrap_servers": "log",
    "connection_string": "log",
    "log_url": "log",
    "consumer_group": "group",
    "group_id": "group",
    "store_url": "store",
    "batch_size": "batch_max_size",
}
_ALIKE = 0.8


def buffer_bytes(at_least: int) -> int:
    """For commands and query servers, which have no `max_buffered_bytes` to read a huge batch with."""
    name = f"{DEFAULT_PREFIX}MAX_BUFFERED_BYTES"
    value = _cleaned("max_buffered_bytes", os.environ.get(name, ""))
    return max(at_least, cast(int, text.size(name, value))) if value else at_least


class Environment:
    """The variables as they were when it was made. It has no repr of them, since some are secret."""

    def __init__(self, prefix: str, ignored: Collection[str] = (), *, strict: bool = True) -> None:
        """Unless `strict`, a name that is close to a setting gets only a warning."""
        if not isinstance(prefix, str):
            raise ConfigurationError(f"from_env takes a prefix, such as {DEFAULT_PREFIX!r}")
        self._prefix = prefix + "_" * prefix[-1:].isalnum()
        self._strict = strict
        self._names = sorted(name for name, value in os.environ.items() if value.strip())
        given = {each: _cleaned(each, os.environ.get(self._name(each), "")) for each in SETTINGS}
        self._values = {each: value for each, value in given.items() if value and each not in ignored}
        #: Opens the store when a run first needs it, and so never under a harness. None if none is set.
        self.open_store = cache(self._open_store) if "store" in self._values else None

    def arguments(self, called: Mapping[str, Any], *, connect: bool = True) -> dict[str, Any]:
        """EventProcessor's arguments: those of the builder's calls, over those of the variables.

        A variable that a call overrides is not read. Without `connect`, those for the broker are not either.
        """
        faults, found = ErrorCollector(), dict(called)
        faults.found += self._misspelt()
        log = found[CONNECTION] = called[CONNECTION] or self._values.get("log")
        with faults.noted():
            if called["group"] is None and (connect or "group" in self._values):
                found["group"] = check_group(self._values.get("group"), self._name("group"))
        with faults.noted():
            found["topic"] = self._topic(called, log, connect=connect)
        for option in _OPTIONS:
            with faults.noted():
                if option not in BROKER_OPTIONS:
                    found |= self._option(option, called)
        with faults.noted():
            if connect:
                found |= self.broker_options(log, called)
        faults.raise_any()
        return found

    def broker_options(self, log: object, called: Mapping[str, Any]) -> dict[str, Any]:
        """Variables that are set for a broker must not get in the way of using an embedded log."""
        faults, found = ErrorCollector(), {name: called[name] for name in BROKER_OPTIONS if name in called}
        if not str(log).lower().startswith(("local://", "memory://")):
            for option in "transport_type", "proxy_configuration":
                with faults.noted():
                    found |= self._option(option, called)
            with faults.noted():
                found |= self._configuration(found)
        faults.raise_any()
        return found

    def explain(self, fault: str, called: Collection[str]) -> str:
        """Name the variables behind settings that do not fit together."""
        words = set(re.findall(r"\w+", fault))
        parts = {
            each
            for option, how in _OPTIONS.items()
            for part, each in ({it: f"{option}_{it}" for it in how} if isinstance(how, dict) else {}).items()
            if part in words and (option not in called or option not in _CLASSES)
        }
        whole = words.difference(called)
        names = [self._name(each) for each in self._values if each in whole or each in parts]
        return f"{fault} (see {', '.join(names)})" if names else fault

    def _name(self, setting: str) -> str:
        return self._prefix + setting.upper()

    def _open_store(self) -> PartitionManager:
        with _blaming(self._name("store")):
            return PartitionManager.from_url(self._values["store"])

    def _topic(self, called: Mapping[str, Any], log: object, *, connect: bool) -> object:
        in_log, own_log = None, called[CONNECTION] is not None
        try:
            in_log = parse_endpoint(log, has_credential="credential" in called).topic
        except ConfigurationError as error:
            if connect and not own_log:
                raise ConfigurationError(f"{self._name('log')}: {error}") from None
        if called.get("topic") is not None or (own_log and in_log):
            return called.get("topic")
        topic, pattern = self._name("topic"), self._name("topic_pattern")
        match self._values.get("topic"), self._values.get("topic_pattern"):
            case str(), str():
                raise ConfigurationError(f"set {topic} or {pattern}, not both")
            case str(names), _:
                return _topics(topic, names)
            case _, str(expression):
                return _pattern(pattern, expression)
        if connect and not in_log:
            raise ConfigurationError(f"the topic is missing: set {topic} or {pattern}")
        return None

    def _option(self, option: str, called: Mapping[str, Any]) -> dict[str, object]:
        how, check = _OPTIONS[option], _checks()[option]
        if not isinstance(how, dict):
            if option in called or option not in self._values:
                return {}
            name = self._name(option)
            if (value := how(name, self._values[option])) is not None:
                check(name, value)
            return {option: value}
        if option in _CLASSES and option in called:
            return {}
        faults, parts, names = ErrorCollector(), dict(called.get(option, {})), []
        for part, parse in how.items():
            if part not in parts and (setting := f"{option}_{part}") in self._values:
                names.append(name := self._name(setting))
                with faults.noted():
                    parts[part] = parse(name, self._values[setting])
                    if option not in _CLASSES:
                        checks_of(check)[part](name, parts[part])
        faults.raise_any()
        if not names:
            return {}
        with _blaming(", ".join(names)):
            return {option: _CLASSES.get(option, dict)(**parts)}

    def _configuration(self, found: Mapping[str, Any]) -> dict[str, object]:
        """A call overrides only its own entries. Dropping the file's others could switch TLS off."""
        options: dict[str, Any] = {"configuration": {}}
        if path := self._values.get("configuration"):
            options = read_configuration(path, f"the file that {self._name('configuration')} names")
        entries = options["configuration"] or {}
        called = found.get("configuration") or {}
        if not isinstance(called, Mapping):
            return {}  # the processor's own check says what is wrong
        for entry in _CONFIGURATION.keys() & self._values.keys() - called.keys():
            entries[entry] = _CONFIGURATION[entry](self._name(entry), self._values[entry])
        proxy = found.get("proxy_configuration", options.get("proxy_configuration"))
        return {"configuration": {**entries, **called} or None, "proxy_configuration": proxy}

    def _misspelt(self) -> Iterator[str]:
        """A near miss is an error. Other names only get a warning, as the application may have its own."""
        known = *SETTINGS, *_FOR_COMMANDS
        spelled = set(map(self._name, known))
        for name in (name for name in self._names if self._prefix and name not in spelled):
            setting = name[len(self._prefix) :].lower()
            if not name.upper().startswith(self._prefix.upper()):
                first, _, rest = name.partition("_")
                if (
                    rest.lower() in SETTINGS
                    and self._prefix == DEFAULT_PREFIX
                    and _close(first, ["EVENTPROC"])
                ):
                    _warn(name)
            elif _OF_A_SERVICE.fullmatch(setting) or setting.startswith("registry_"):
                continue
            elif not (meant := _meant(setting, known)):
                _warn(name)
            elif self._strict:
                yield f"{name} is not a setting; did you mean {self._name(meant)}?"
            else:
                _warn(name, closest=self._name(meant))


_checks = cache(partial(checks_of, ProcessorOptions))


def _cleaned(setting: str, value: str) -> str:
    if setting == _PASSWORD:
        return value.rstrip("\r\n")
    value = value.strip()
    # `docker run --env-file` keeps quotes.
    return value[1:-1].strip() if len(value) > 1 and value[0] == value[-1] in "\"'" else value


def _meant(setting: str, known: Collection[str]) -> str | None:
    if setting in _OTHER_NAMES:
        return _OTHER_NAMES[setting]
    if any(setting.endswith(f"_{each}") for each in known):  # of another processor, with a longer prefix
        return None
    shortened = [each for each in known if "_" in setting and each.endswith(f"_{setting}")]
    return shortened[0] if shortened else _close(setting, known)


def _close(word: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, 1, _ALIKE)), None)


def _warn(name: str, **details: str) -> None:
    Logger({}).warning("ignoring a variable that is not a setting", variable=name, **details)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    faults = ErrorCollector()
    with faults.noted():
        yield
    faults.found = [f"{name}: {fault}" for fault in faults.found]
    faults.raise_any()
