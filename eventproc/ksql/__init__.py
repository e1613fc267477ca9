"""A client for the query server."""
