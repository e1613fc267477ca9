"""The errors that the server reports to clients, with ksqlDB's error codes."""

from typing import Any

from eventproc.model.errors import ConfigurationError, EventProcError
from eventproc.model.logger import Logger

BAD_REQUEST, BAD_STATEMENT, WRONG_ROUTE, TOO_MANY_QUERIES = 40000, 40001, 40002, 40003
NOT_AUTHENTICATED, FORBIDDEN, NOT_FOUND, TOO_LARGE = 40100, 40300, 40400, 41300
TOO_SLOW, NO_SERVER, RATE_LIMITED = 40800, 41200, 42900
FAILED, COMMAND_TIMEOUT, STOPPING = 50000, 50301, 50303


class RequestError(Exception):
    """An error that is sent to the client. The HTTP status is the first three digits of `code`."""

    def __init__(self, code: int, message: str, statement: str | None = None) -> None:
        super().__init__(message)
        self.code, self.status, self.statement = code, code // 100, statement
        #: The results of the request's earlier statements.
        self.entities: list[dict[str, Any]] = []
        #: In a script, the index of the statement that failed, and how many statements had been run.
        self.index: int | None = None
        self.executed = 0

    def body(self) -> dict[str, Any]:
        body = {"@type": "generic_error", "error_code": self.code, "message": str(self)}
        if self.statement is None:
            return body
        if self.index is not None:
            body |= {"statementIndex": self.index, "statementsRun": self.executed}
        return body | {"@type": "statement_error", "statementText": self.statement, "entities": self.entities}


def as_request_error(error: Exception) -> RequestError:
    """An unexpected error is logged, and its message is kept from the client."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, EventProcError):
        return RequestError(BAD_REQUEST if isinstance(error, ConfigurationError) else FAILED, str(error))
    Logger({}).error("a request failed", exc_info=error)
    return RequestError(FAILED, f"the server failed with {type(error).__name__}; its log has the details")
