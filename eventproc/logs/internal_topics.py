"""Tells by its name whether a topic holds a system's own records, and not a user's events."""

#: The start of the query server's own topics.
QUERY_PREFIX = "eventproc-query-"
#: The start of the topics in which a processor's deferred events wait.
RETRY_PREFIX = "eventproc-retry-"
#: Kafka's and hosted services' topics, and those of Confluent's and Redpanda's components.
_PREFIXES = QUERY_PREFIX, RETRY_PREFIX, "__", "_confluent", "_redpanda", "_schemas"
#: A streams app's topics. Kafka Streams uses the first two as well.
_SUFFIXES = "-changelog", "-repartition", "-watermarks"


def is_internal(topic: str) -> bool:
    return topic.startswith(_PREFIXES) or topic.endswith(_SUFFIXES)
