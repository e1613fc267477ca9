"""A client for the query server, which speaks ksqlDB's protocol. Using it needs the `client` extra."""

from eventproc.ksql.batched import BatchedQueryResult
from eventproc.ksql.blocking import BlockingClient, BlockingQueryResult
from eventproc.ksql.client import Client
from eventproc.ksql.columns import ColumnType, SqlType
from eventproc.ksql.errors import KsqlError
from eventproc.ksql.options import ClientOptions
from eventproc.ksql.replies import InsertAck, QueryInfo, StatementResult, StreamInfo, TableInfo, TopicInfo
from eventproc.ksql.rows import Row
from eventproc.ksql.streamed import StreamedQueryResult
from eventproc.ksql.values import KsqlArray, KsqlObject

__all__ = [
    "BatchedQueryResult",
    "BlockingClient",
    "BlockingQueryResult",
    "Client",
    "ClientOptions",
    "ColumnType",
    "InsertAck",
    "KsqlArray",
    "KsqlError",
    "KsqlObject",
    "QueryInfo",
    "Row",
    "SqlType",
    "StatementResult",
    "StreamInfo",
    "StreamedQueryResult",
    "TableInfo",
    "TopicInfo",
]
