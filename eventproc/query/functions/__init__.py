"""The fixed table of all that query text can call."""
