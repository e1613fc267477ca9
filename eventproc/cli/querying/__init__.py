"""The parts of `eventproc query`."""
