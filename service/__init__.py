"""HTTP API, queue and workers."""
