"""Serdes in Confluent's wire format, and the client of the schema registry that they use."""
