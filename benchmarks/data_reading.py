"""Time and memory to read a data set as it grows: `python -m benchmarks.data_reading`. Linux."""

import json
import pydoc_data.topics
import tempfile
import threading
import time
from pathlib import Path

from qatforge.intake.hub import fetch_model
from qatforge.qat.models import Loaded, load_model
from qatforge.qat.tasks import make_task
from qatforge.spec import JobSpec

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABYTES = (6, 60, 600)


def own_memory() -> int:
    """Resident megabytes, less mapped files, which the system takes back when it needs to."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) // 1024


def write(path: Path, megabytes: int) -> None:
    """Python's own help text, over and over, in rows of 20 words."""
    words = " ".join(pydoc_data.topics.topics.values()).replace('"', "").split()
    texts = [" ".join(words[at : at + 20]) for at in range(0, len(words), 20)]
    formats = {".csv": '"{}",1\n'.format, ".txt": "{}\n".format}
    row = formats.get(path.suffix, lambda text: json.dumps({"text": text, "label": 1}) + "\n")
    block = "".join(map(row, texts)).encode()
    with path.open("wb") as file:
        file.write(b"text,label\n" if path.suffix == ".csv" else b"")
        for _ in range(round(megabytes * 10**6 / len(block))):
            file.write(block)


def measure(loaded: Loaded, path: Path) -> str:
    done, seen = threading.Event(), [own_memory()]

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(own_memory())

    threading.Thread(target=watch).start()
    started = time.process_time()
    make_task(loaded, JobSpec(steps=100), path, None, "cpu", path.parent / "scratch")
    seconds = time.process_time() - started
    done.set()
    return f"{seconds:.1f} s, {max(seen) - seen[0]} MB"


def main() -> None:
    print("| data | " + " | ".join(f"{size} MB" for size in MEGABYTES) + " |")
    for name, suffix in ((CLASSIFIER, "csv"), (CLASSIFIER, "jsonl"), (LANGUAGE_MODEL, "txt")):
        loaded, cells = load_model(fetch_model(name)), []
        for megabytes in MEGABYTES:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / f"data.{suffix}", megabytes)
                cells.append(measure(loaded, path))
        print(f"| {loaded.task}, .{suffix} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
