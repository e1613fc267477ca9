"""What runs in the measured processes. A module imports only its own library, which keeps memory comparable.

Every function returns its figures, and raises unless it read or sent exactly what it should have.
"""
