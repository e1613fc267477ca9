"""Streams and tables, which add steps to a topology."""
