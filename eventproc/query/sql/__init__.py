"""The SQL of the query server: ksqlDB's dialect, over streams and tables that have declared columns."""
