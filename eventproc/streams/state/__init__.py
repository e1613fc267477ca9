"""Where a topology keeps what it remembers."""
