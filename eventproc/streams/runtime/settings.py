"""A StreamsApp's settings, and the checks that turn its arguments into them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from eventproc.core.worker.failure_policy import PolicyChoice, check_policies
from eventproc.core.worker.settings import (
    WorkerOptions,
    WorkerSettings,
    check_budget,
    checked_options,
    seconds_or_zero,
)
from eventproc.model.checks import ErrorCollector, nearest
from eventproc.model.connection import checks_of, parse_connection
from eventproc.model.endpoints import parse_endpoint
from eventproc.model.errors import ConfigurationError
from eventproc.model.timing import Duration
from eventproc.streams.planning.graph import check_name
from eventproc.streams.planning.plan import Plan

#: Stands for the topic in the keys of an app's group. No real topic can have this name.
GROUP_TOPIC = "@streams"
#: This plus a changelog's name is the checkpoint that holds its end. No input can have such a name.
END_PREFIX = "@end:"

_MAX_ADDRESS = 500


def check_address(name: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(rf"[!-?A-~]{{1,{_MAX_ADDRESS}}}", value):
        raise ConfigurationError(
            f"{name} must be text such as 'http://10.0.0.7:8000', of up to {_MAX_ADDRESS} ASCII characters. "
            "It may have no space, and no @, since it is stored and shown in errors with any password in it"
        )
    return value


def transactional_id(app: str, task: int) -> str:
    """The id does not depend on the topology, so a worker also fences one that runs an older one."""
    return f"{app}-{task}"


def positions_group(app: str) -> str:
    """The Kafka group of the transactions' positions, which nothing else writes."""
    return f"{app}-positions"


class AppOptions(WorkerOptions, total=False):
    """The options that a StreamsApp and a QueryApp share."""

    commit_interval: Annotated[Duration | None, seconds_or_zero]
    """The least time between a task's commits (default: 0.1 s). Output is sent when it commits."""
    cache_bytes: Annotated[int | None, check_budget]
    """Roughly what all of a worker's stores may use for caching and buffering writes (default: 64 MiB)."""


class StreamsOptions(AppOptions, total=False):
    """The `**options` of StreamsApp."""

    advertised_address: Annotated[str | None, check_address]
    """Where your clients reach this worker, such as its URL. Others put it in `StateUnavailableError`."""
    on_failure: Annotated[PolicyChoice | None, check_policies]
    """A `FailurePolicy` or a list, as for a processor, but with no `timeout` and no `then="defer"`."""


@dataclass(frozen=True, kw_only=True)
class StreamsSettings(WorkerSettings):
    #: None leaves it to the topology. A run's settings have True or False.
    exactly_once: bool | None = None
    #: This app's own directory within the one that was given.
    state_dir: Path | None = None
    advertised_address: str | None = None
    commit_interval: float = 0.1
    cache_bytes: int = 64 << 20
    #: Set for an EPL query, which skips what the log refuses. It gets the first cause of each such count.
    refusal_causes: dict[tuple[str, str], str] | None = None

    def transactional_id(self, task: int) -> str:
        return transactional_id(self.consumer_group, task)

    @property
    def positions_group(self) -> str:
        return positions_group(self.consumer_group)


def streams_settings(
    plan: Plan, connection: object, app: object, options: Mapping[str, Any]
) -> StreamsSettings:
    faults = ErrorCollector()
    known = checks_of(StreamsOptions)
    names = ["exactly_once", "state_dir", *known]
    for name in options.keys() - names:
        faults.found.append(f"a StreamsApp has no option {name!r}; {nearest(name, names)}")
    values = checked_options(
        {name: options[name] for name in known if name in options}, StreamsOptions, faults
    )
    with faults.noted():
        values["consumer_group"] = check_name("application_id", app)
    with faults.noted():
        # The topology names the topics, so one in the connection string is ignored.
        endpoint = replace(parse_endpoint(connection, has_credential="credential" in options), topic=None)
        values["connection"] = parse_connection(endpoint, plan.sources[0], options)
    with faults.noted():
        if not isinstance(options["exactly_once"], bool | None):
            raise ConfigurationError("exactly_once must be True or False, or None for the default")
        values["exactly_once"] = options["exactly_once"]
    with faults.noted():
        if (directory := options["state_dir"]) is not None:
            if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
                raise ConfigurationError(
                    "state_dir must be a directory's path, or None to keep state in memory"
                )
            values["state_dir"] = Path(directory).expanduser().absolute() / str(app)
    if "on_failure" in values:
        if values["on_failure"].timeout is not None:
            faults.found.append(
                "a topology's functions cannot be interrupted: leave out FailurePolicy's timeout"
            )
        if any(policy.then == "defer" for policy in values["on_failure"].each):
            faults.found.append(
                "a StreamsApp cannot defer, since its state depends on the order of records: use "
                "then='dead_letter', or do the step that fails in an EventProcessor"
            )
        if set(values["on_failure"].dead_letter_topics) & set(plan.sources):
            faults.found.append(
                "dead_letter_topic is a topic being read, so it would never end; name another"
            )
    faults.raise_any()
    return StreamsSettings(**values)
