"""Stateless steps. Each takes the user's function, and then the arguments of an Operator's `make`."""

from collections.abc import Callable
from typing import Any

from eventproc.model.copies import copy_of
from eventproc.streams.engine.step import Step
from eventproc.streams.records import Forward

Function = Callable[..., Any]


def filter_(predicate: Function, _: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        if predicate(key, value):
            forward(key, value, timestamp)

    return process


def map_(mapper: Function, _: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        pair = mapper(key, value)
        key, value = pair if type(pair) is tuple and len(pair) == 2 else as_pair(pair)
        forward(key, value, timestamp)

    return process


def map_values(mapper: Function, _: Step, forward: Forward) -> Forward:
    return lambda key, value, timestamp: forward(key, mapper(value), timestamp)


def flat_map(mapper: Function, _: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        for new_key, new_value in map(as_pair, mapper(key, value)):
            forward(new_key, new_value, timestamp)

    return process


def flat_map_values(mapper: Function, _: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        for each in mapper(value):
            forward(key, each, timestamp)

    return process


def select_key(selector: Function, _: Step, forward: Forward) -> Forward:
    return lambda key, value, timestamp: forward(selector(key, value), value, timestamp)


def peek(action: Function, _: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        action(key, value)
        forward(key, value, timestamp)

    return process


def pass_through(_: Step, forward: Forward) -> Forward:
    return forward


def branch(predicates: tuple[Function, ...], step: Step, _: Forward) -> Forward:
    """The step's children are the branches, in order. An extra child at the end is the default branch."""
    children = list(step.children.values())
    routes, default = list(zip(predicates, children, strict=False)), children[len(predicates) :]
    last = None if default else routes[-1]

    def process(key: Any, value: Any, timestamp: int) -> None:
        for route in routes:
            # A predicate that changes the record and then rejects it must not affect the later branches.
            own_key, own_value = (key, value) if route is last else (copy_of(key), copy_of(value))
            if route[0](own_key, own_value):
                return route[1](own_key, own_value, timestamp)
        return default[0](key, value, timestamp) if default else None

    return process


def drop_null_keys(step: Step, forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        if key is None:
            step.skip("null key")
        else:
            forward(key, value, timestamp)

    return process


def as_pair(result: Any) -> tuple[Any, Any]:
    """Check a function's result. A string or a dict of length two would unpack too, into nonsense."""
    if type(result) is tuple and len(result) == 2:
        return result
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    raise TypeError(f"this step's function must give (key, value) pairs, and gave a {type(result).__name__}")
