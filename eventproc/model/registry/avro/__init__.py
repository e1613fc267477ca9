"""Avro, which fastavro encodes and decodes. It trusts its input, so the checks are made here."""
