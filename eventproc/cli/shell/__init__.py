"""The parts of `eventproc sql`."""
