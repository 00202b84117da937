"""Measures a command as a whole process.

A child inherits its parent's peak memory on Linux, so a small process in between starts it.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure_process(command, **options):
    """Run `command` with `subprocess.run`'s `options`, and return its times and peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "usage.json")
        subprocess.run([sys.executable, __file__, path, *map(str, command)], check=True, **options)
        return json.loads(path.read_text())


if __name__ == "__main__":
    started_at = time.monotonic()
    status = subprocess.call(sys.argv[2:])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = {
        "seconds": time.monotonic() - started_at,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": 1024 * usage.ru_maxrss,
    }
    Path(sys.argv[1]).write_text(json.dumps(figures))
    sys.exit(status)
