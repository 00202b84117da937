"""Quantize DistilBERT to int8 through a running service and the SDK: `make demo`.

The reviews are synthetic and unlabeled (see demo_data.py), so the report compares the int8 model
with the float one. It says nothing about accuracy on real reviews.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from demo_data import generate_reviews, write_reviews

from qatforge import Client, QatforgeError
from qatforge.cli.progress import show_progress
from qatforge.cli.terminal import open_terminal

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAIN_ROW_COUNT, TEST_ROW_COUNT = 500, 300
OUTPUT_DIRECTORY = Path("out/demo")


@contextmanager
def start_service(directory: Path) -> Iterator[str]:
    """`qatforge serve` on a free port. It leaves alone any database that the shell names."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", "--port", str(port), "--home", str(directory / "home"), "--workers", "1"]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("QATFORGE_")
    }
    url, log = f"http://127.0.0.1:{port}", directory / "service.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "qatforge", *serve]
        service = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        deadline = time.monotonic() + 120
        while not is_healthy(url):
            if service.poll() is not None or time.monotonic() > deadline:
                raise QatforgeError(f"The service did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield url
    finally:
        service.terminate()
        service.wait()


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", trust_env=False).is_success
    return False


def main() -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary_directory, open_terminal() as terminal:
        directory = Path(temporary_directory)
        reviews = generate_reviews(TRAIN_ROW_COUNT + TEST_ROW_COUNT)
        train_path = write_reviews(directory / "train.csv", reviews[TEST_ROW_COUNT:])
        test_path = write_reviews(directory / "test.csv", reviews[:TEST_ROW_COUNT])
        with start_service(directory) as url, Client(url) as client:
            terminal.say(f"While the demo runs, its dashboard is at {url}")
            with show_progress(terminal) as progress:
                job = client.submit(MODEL, train_path, test_path, scheme="w8a8", target="onnx")
                for event in job.events():
                    progress.event(event)
                job.wait().download(OUTPUT_DIRECTORY, overwrite=True, progress=progress.download)
            terminal.result(job.report)
        seconds = time.monotonic() - started
        terminal.say(f"Done in {seconds:.0f} s. {OUTPUT_DIRECTORY} has model.onnx and report.html.")


if __name__ == "__main__":
    try:
        main()
    except QatforgeError as error:
        sys.exit(str(error))
