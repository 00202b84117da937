"""Write the stored-format fixtures with the qatforge on PYTHONPATH. See README.md."""

import argparse
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from torch import nn

import qatforge
from qatforge import Client, qat
from qatforge.cli import main
from qatforge.cli.progress import Progress

WORDS = ["good", "great", "fine", "bad", "dull", "poor", "the", "a", "film", "cast", "was", "and"]
LLAMA = "inputs/llama --data inputs/text.txt"
BERT = "inputs/bert --data inputs/reviews.csv"
CNN = "inputs/cnn.pt2 --data inputs/images.npz"

EXPORTS = {
    "torch": f"{LLAMA} --scheme w4a16 --target torch --steps 0",
    "onnx": f"{BERT} --scheme w8a8 --target onnx --steps 0",
    "compressed-tensors": f"{LLAMA} --scheme w4a16 --target compressed-tensors --steps 0",
    "gguf": f"{LLAMA} --scheme q4_0 --target gguf --steps 0",
    "graph": f"{CNN} --scheme w8a8 --target torch --record-outputs --steps 0",
}


def is_ptq_checkpoint(event):
    return event.saved and event.stage == "initialise"


def is_recalibration_checkpoint(event):
    return event.saved and event.stage == "train"


def is_training_step_12(event):
    return event.step == 12 and event.loss is not None


# Name: (arguments of `qatforge run`, predicate of the event at which it receives SIGINT).
LLAMA_DEFAULT_STEPS = f"{LLAMA} --scheme w4a16 --target torch"
UNFINISHED_RUNS = {
    "graph_after_ptq": (f"{CNN} --scheme w8a8 --target torch --steps 0", is_ptq_checkpoint),
    "llama_after_ptq": (LLAMA_DEFAULT_STEPS, is_ptq_checkpoint),
    "llama_after_recalibration": (LLAMA_DEFAULT_STEPS, is_recalibration_checkpoint),
    "llama_in_training": (LLAMA_DEFAULT_STEPS, is_training_step_12),
    "bert_in_training": (f"{BERT} --scheme w4a8 --target torch --steps 20", is_training_step_12),
}


def write_inputs(directory):
    """Write three seeded models and their data. Return example inputs by model path."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "initializer_range": 0.15,
    }
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [("h", "e"), ("i", "n"), ("e", "r"), ("o", "n")]
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    transformers.GPT2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=merges,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="</s>",
    ).save_pretrained(directory / "llama")
    llama_config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        num_key_value_heads=1,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    transformers.LlamaForCausalLM(llama_config).save_pretrained(directory / "llama")

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, model_max_length=64
    ).save_pretrained(directory / "bert")
    bert_config = transformers.BertConfig(vocab_size=len(tokens), **sizes)
    transformers.BertForSequenceClassification(bert_config).save_pretrained(directory / "bert")

    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    program = torch.export.export(
        nn.Sequential(*layers, nn.Linear(128, 3)).eval(),
        (torch.zeros(2, 3, 8, 8),),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains absolute paths.
    torch.export.save(program, directory / "cnn.pt2")

    generator = random.Random(0)
    sentences = [" ".join(generator.choices(WORDS, k=generator.randint(5, 16))) for _ in range(150)]
    (directory / "text.txt").write_text("".join(f"{sentence}.\n" for sentence in sentences))
    rows = "".join(f"{sentence},{int('good' in sentence)}\n" for sentence in sentences)
    (directory / "reviews.csv").write_text(f"text,label\n{rows}")
    images, labels = torch.rand(48, 3, 8, 8), torch.randint(3, (48,))
    np.savez(directory / "images.npz", input=images.numpy(), labels=labels.numpy())

    bert_ids = torch.randint(len(tokens), (8, 12))
    return {
        "inputs/llama": {"input_ids": torch.randint(llama_config.vocab_size, (1, 8))},
        "inputs/bert": {
            "input_ids": bert_ids,
            "attention_mask": torch.ones_like(bert_ids),
            "token_type_ids": torch.zeros_like(bert_ids),
        },
        "inputs/cnn.pt2": {"input": torch.rand(8, 3, 8, 8)},
    }


def run_job(arguments, output_directory, should_stop=lambda event: False):
    """Call `qatforge run`, and raise SIGINT at the first event that satisfies `should_stop`."""
    show_event = Progress.event

    def handle_event(progress, event):
        show_event(progress, event)
        if should_stop(event):
            signal.raise_signal(signal.SIGINT)

    argv = ["qatforge", "run", *arguments.split(), "--device", "cpu", "--out", output_directory]
    with (
        mock.patch.object(Progress, "event", handle_event),
        mock.patch.object(sys, "argv", argv),
        suppress(SystemExit),
    ):
        main()


def record_outputs(name, export_directory, example_inputs):
    """Store the example inputs, the export's outputs for them, and its integer tensors."""
    model = qat.load(export_directory)
    with torch.no_grad():
        output = model(**example_inputs)
    tensors = {f"inputs/{key}": tensor for key, tensor in example_inputs.items()}
    tensors["output"] = getattr(output, "logits", output).contiguous()
    with tempfile.TemporaryDirectory() as directory:
        qat.export(model, directory, target="torch")
        for key, tensor in load_file(Path(directory, "model.safetensors")).items():
            if not tensor.is_floating_point():
                tensors[f"codes/{key}"] = tensor.clone()
    save_file(tensors, f"expected/{name}.safetensors")


def write_unfinished_run(name, arguments, should_stop, example_inputs):
    """Interrupt a job, then record the result of resuming a copy of it."""
    run_job(arguments, f"unfinished/{name}", should_stop)
    # A copy of the source model, which every attempt writes again.
    shutil.rmtree(f"unfinished/{name}/.qatforge/work/scratch/0/admitted-model")
    record = torch.load(f"unfinished/{name}/.qatforge/work/record.pt")
    shutil.copytree(f"unfinished/{name}", "resumed")
    run_job(arguments, "resumed")
    record_outputs(name, "resumed", example_inputs)
    report = json.loads(Path("resumed/report.json").read_text())
    shutil.rmtree("resumed")
    training = record["done"].get("training")
    stages = [stage for stage in ("rounded", "initial", "refitted") if record["done"].get(stage)]
    return {
        "arguments": arguments.split(),
        "scores": {stage: report["scores"][stage] for stage in ["float", *stages]},
        "kl": {stage: report["kl"][stage] for stage in stages},
        "curve": training["history"]["curve"] if training else [],
    }


@contextmanager
def start_service(worker_count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = f"-m qatforge serve --home service_home --port {port} --workers {worker_count}"
    with subprocess.Popen([sys.executable, *arguments.split()]) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
            with Client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            process.terminate()


def write_service_home(example_inputs):
    """Run one job to completion, and submit a second one while there is no worker."""
    model, data = "inputs/cnn.pt2", "inputs/images.npz"
    with start_service(worker_count=1) as client:
        finished = client.submit(model, data, scheme="w8a8", target="onnx", steps=2).wait(600)
        finished.download("downloaded")
        event_stages = [event.stage for event in finished.events()]
        artifacts = {artifact.name: artifact.sha256 for artifact in finished.artifacts()}
    record_outputs("finished_job", "downloaded", example_inputs[model])
    shutil.rmtree("downloaded")
    with start_service(worker_count=0) as client:
        queued = client.submit(model, data, scheme="w4a8", target="torch", steps=3)
    with closing(sqlite3.connect("service_home/qatforge.sqlite")) as connection:
        connection.execute("VACUUM")  # Closing also merges the write-ahead log.
    return {
        "finished_job": finished.id,
        "queued_job": queued.id,
        "artifacts": artifacts,
        "event_stages": event_stages,
    }


def write_fixtures():
    """Write every fixture under the working directory, using relative paths only."""
    Path("expected").mkdir()
    example_inputs = write_inputs(Path("inputs"))
    for name, arguments in EXPORTS.items():
        run_job(arguments, f"exports/{name}")
        record_outputs(name, f"exports/{name}", example_inputs[arguments.split()[0]])
    expected = {"service": write_service_home(example_inputs)}
    for name, (arguments, should_stop) in UNFINISHED_RUNS.items():
        inputs = example_inputs[arguments.split()[0]]
        expected[name] = write_unfinished_run(name, arguments, should_stop, inputs)
    # Resuming recalibrated this model. Its checkpoint holds the model of exports/torch.
    shutil.copyfile("expected/torch.safetensors", "expected/llama_after_ptq.safetensors")
    Path("expected/jobs.json").write_text(json.dumps(expected, indent=1) + "\n")


def check_no_local_paths(directory):
    local_paths = [directory, Path.home(), sys.prefix, Path(qatforge.__file__).parents[1]]
    for path in filter(Path.is_file, directory.rglob("*")):
        for local_path in local_paths:
            if os.fsencode(f"{local_path}/") in path.read_bytes():
                raise SystemExit(f"{path} contains the local path {local_path}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=lambda value: Path(value).resolve())
    output_directory = parser.parse_args().output_directory
    if output_directory.exists():
        parser.error(f"output_directory {output_directory} exists. Name a new directory.")
    print(f"Writing fixtures with {qatforge.__file__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        write_fixtures()
        check_no_local_paths(Path(temporary_directory))
        shutil.copytree(temporary_directory, output_directory)
