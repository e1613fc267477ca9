"""Checks of the functions that give a user's context managers, for middleware and lifespans."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from eventproc.core.worker.partition_context import PartitionContext
from eventproc.model.errors import ConfigurationError

_Manager = AbstractContextManager[object] | AbstractAsyncContextManager[object]
Middleware = Callable[[PartitionContext, Any], _Manager]
LifespanFactory = Callable[[], _Manager]

_CONTEXTLIB = contextmanager.__code__.co_filename


def check_factory(option: str, factory: Any, parameters: tuple[str, ...] = ()) -> Any:
    wanted = f"{option} takes a function of ({', '.join(parameters)}) that returns a context manager"
    if not callable(factory) or not _accepts(factory, len(parameters)):
        if not isinstance(factory, type) and (hasattr(factory, "__exit__") or hasattr(factory, "__aexit__")):
            raise ConfigurationError(f"{wanted}, not a context manager: pass the function without calling it")
        found = "has other parameters" if callable(factory) else "is not a function"
        raise ConfigurationError(f"{wanted}, and {name_of(factory)} {found}")
    if inspect.isgeneratorfunction(factory):
        raise ConfigurationError(f"{wanted}: put @contextlib.contextmanager on {name_of(factory)}")
    if inspect.isasyncgenfunction(factory) or inspect.iscoroutinefunction(factory):
        raise ConfigurationError(
            f"{wanted}: put @contextlib.asynccontextmanager on {name_of(factory)}, and have it yield once"
        )
    return factory


def check_middleware(name: str, value: object) -> tuple[Middleware, ...]:
    factories = value if isinstance(value, list | tuple) else [value]
    return tuple(check_factory(name, each, ("context", "event_or_batch")) for each in factories)


def check_for_plain_handler(factories: Sequence[Middleware]) -> None:
    """Refuse those that are known to be async before they are called."""
    for factory in factories:
        if inspect.isasyncgenfunction(inspect.unwrap(factory)):
            raise needs_async_handler(factory)


def needs_async_handler(factory: Middleware) -> ConfigurationError:
    return ConfigurationError(
        f"middleware {name_of(factory)} is async, and the handler is a plain `def`, whose thread has no "
        "event loop: write the middleware with @contextmanager, or make the handler and its decorators async"
    )


def no_manager(option: str, factory: object, result: object) -> ConfigurationError:
    if inspect.iscoroutine(result):
        result.close()
    return ConfigurationError(
        f"{option} {name_of(factory)} must return a context manager, not {type(result).__name__}: use "
        "@contextmanager or @asynccontextmanager, or return contextlib.nullcontext() to do nothing"
    )


def name_of(factory: object) -> str:
    """Not its repr, which for a partial shows arguments such as a database's URL."""
    function = factory.func if isinstance(factory, partial) else factory
    return getattr(function, "__name__", type(function).__name__)


def add_note(error: BaseException, note: str) -> None:
    with suppress(Exception):  # it may be frozen
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _accepts(function: Any, count: int) -> bool:
    # A decorator may supply arguments, so only contextlib's, which do not, are looked through.
    transparent = getattr(getattr(function, "__code__", None), "co_filename", None) == _CONTEXTLIB
    try:
        signature = inspect.signature(function.__wrapped__ if transparent else function, follow_wrapped=False)
        signature.bind(*[None] * count)
    except ValueError:  # a built-in may have no signature
        return True
    except TypeError:
        return False
    return True
