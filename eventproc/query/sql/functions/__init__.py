"""The dialect's scalar functions, operators and casts."""
