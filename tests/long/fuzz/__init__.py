"""Compares the compiled codec with the Python one, on random and damaged input."""
