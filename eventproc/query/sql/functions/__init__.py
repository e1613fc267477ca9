"""SQL's functions, operators and casts.

To add a scalar function, put one line into `FUNCTIONS` in the module for its subject, such as `strings`:
`"LEN": function(len, "STRING", INTEGER)`. `binding.function` explains the arguments, and `registry` collects
the modules. An aggregate goes into `AGGREGATES` in `aggregates`. Describe either in signatures.txt, for
DESCRIBE FUNCTION, and in docs/sql.
"""
