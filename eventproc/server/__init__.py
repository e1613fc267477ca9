"""The query server, which `eventproc serve` runs. Its interface is HTTP, so it exports nothing."""
