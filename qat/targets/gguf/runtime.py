"""The exported file in llama.cpp, through the programs that come with it."""

import difflib
import json
import re
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn

from qatforge.errors import VerificationError
from qatforge.qat.targets.gguf.files import FILE
from qatforge.qat.targets.registry import Inputs, Runtime, Seen

PROGRAMS = ("llama-results", "llama-tokenize", "llama-quantize", "llama-bench")
SAME_TOKENS = 0.98
"""llama.cpp has its own Unicode tables, so a rare character may be split another way."""


def run(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [program, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode:
        last = " ".join(done.stderr.strip().splitlines()[-3:])[-400:]
        raise VerificationError(f"{program} failed on the exported file: {last}")
    return done


class Opened(Runtime):
    name = "llama.cpp"
    takes_text = True

    def open(self) -> None:
        if missing := [program for program in PROGRAMS if not shutil.which(program)]:
            self.installed = False
            self.notes.append(
                f"llama.cpp's {missing[0]} is not on the PATH, so the file's tokenizer, outputs, "
                "score and latency were not checked."
            )
            return
        build = re.search(r"version: (.+)", run("llama-results", "--version").stderr)
        self.name = f"llama.cpp {build[1]}" if build else self.name
        self.texts: dict[tuple[int, ...], str] = {}
        self.notes.append("Latency is for generating one token, beside an F16 file.")

    def refed(self, inputs: Inputs) -> list[Inputs]:
        """llama.cpp's programs take text, so each window is decoded and tokenized again."""
        tokenizer, rows = self.contents.tokenizer, []
        masks = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        for ids, mask in zip(inputs["input_ids"], masks.bool(), strict=True):
            text = tokenizer.decode(ids[mask], skip_special_tokens=True)
            if tokenizer.tokenize("a")[0].startswith("▁"):
                text = text.lstrip(" ")  # both add a space of their own, but not by one rule
            theirs, ours = self._tokenize(text), tokenizer.encode(text, verbose=False)
            alike = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio()
            if alike < SAME_TOKENS or ours[:1] != theirs[:1]:
                raise VerificationError(
                    f"llama.cpp tokenizes held-out text unlike the model's tokenizer: {alike:.0%} "
                    f"of the ids agree, and they begin {theirs[:4]} and {ours[:4]}."
                )
            note = "llama.cpp reads text, so its score is on the same windows tokenized again."
            if theirs != ids[mask].tolist() and note not in self.notes:
                self.notes.append(note)
            self.texts[tuple(theirs)] = text
            rows.append({"input_ids": ids.new_tensor([theirs])})
        return [row for row in rows if row["input_ids"].numel() > 1]

    def _tokenize(self, text: str) -> list[int]:
        prompt = self.scratch / "prompt.txt"
        prompt.write_bytes(text.encode())
        options = "--ids", "--no-escape", "--no-parse-special", "--log-disable"
        done = run("llama-tokenize", "-m", self.folder / FILE, "-f", prompt, *options)
        return list(json.loads(done.stdout.splitlines()[-1]))

    def _logits(self, model: Path, inputs: Inputs, *options: str) -> Tensor:
        ids = inputs["input_ids"][0].tolist()
        prompt, results = self.scratch / "prompt.txt", self.scratch / "logits.gguf"
        prompt.write_bytes(f"{self.texts[tuple(ids)]}\n".encode())  # it drops a last newline
        size = max(len(ids), 64)
        run(
            *("llama-results", "-m", model, "-f", prompt, "-o", results, "--no-escape"),
            *("-c", size, "-b", size, "-t", torch.get_num_threads(), *options),
        )
        stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
        return torch.tensor(stored["logits"]).reshape(1, len(ids), -1)

    def predict(self, inputs: Inputs) -> Tensor:
        return self._logits(self.folder / FILE, inputs)

    @cached_property
    def unpacked(self) -> Path:
        """The file with its blocks turned into F16 by llama.cpp itself."""
        path = self.scratch / "unpacked.gguf"
        run("llama-quantize", "--allow-requantize", self.folder / FILE, path, "F16", 2)
        return path

    def observe(self, inputs: Inputs) -> tuple[Tensor, Seen]:
        """On blocks, llama.cpp rounds activations out of sight, at a cost as large as Q8_0's."""
        return self._logits(self.unpacked, inputs, "-ctk", "f32", "-ctv", "f32", "-fa", "off"), {}

    def latencies(self, inputs: Inputs, float_model: nn.Module) -> tuple[float, float]:
        tokens = 8
        done = run(
            *("llama-bench", "-m", self.unpacked, "-m", self.folder / FILE, "-o", "json"),
            *("-p", 0, "-n", tokens, "-r", 3, "-t", torch.get_num_threads()),
        )
        before, after = (min(row["samples_ns"]) / tokens / 1e6 for row in json.loads(done.stdout))
        return before, after
