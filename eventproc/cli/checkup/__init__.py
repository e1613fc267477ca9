"""The checks of `eventproc doctor`."""
