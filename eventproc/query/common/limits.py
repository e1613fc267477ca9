"""The limits of a query's text and events. The language references in docs/ list them."""

MAX_QUERY = 65_536
#: Python's compiler takes 200 nested brackets, and each level of an expression needs up to three.
MAX_QUERY_DEPTH = 60
#: Terms in one expression, with its aliases expanded.
MAX_TERMS = 20_000
#: Terms in all that one query compiles.
MAX_QUERY_TERMS = 100_000
#: Characters in all its constants, which it keeps for as long as it runs.
MAX_CONSTANTS = 4_000_000
MAX_SOURCES = 32
#: Expressions in ORDER BY or GROUP BY, and nodes in a pattern.
MAX_PARTS = 100

MAX_EVENT_DEPTH = 64
MAX_FIELDS = 1000
