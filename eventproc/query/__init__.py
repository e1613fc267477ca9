"""Continuous SQL over JSON events, with no schema: in this process, or over a log on many workers."""

from eventproc.query.app import QueryApp
from eventproc.query.engine import QueryEngine
from eventproc.query.errors import QueryError, QueryLimitError
from eventproc.query.user_functions import Aggregate

__all__ = ["Aggregate", "QueryApp", "QueryEngine", "QueryError", "QueryLimitError"]
