"""Quantization-aware training with the Hugging Face Trainer: a text classifier to int8 ONNX.

    python examples/trainer.py distilbert/distilbert-base-uncased-finetuned-sst-2-english \\
        train.csv out/trainer

The Trainer is used as it always is. Only the two lines that call `qat` are new.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from qatforge import qat

BATCH_SIZE, CALIBRATION_BATCHES = 16, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face folder or hub name")
    parser.add_argument("data", type=Path, help="a CSV file with text, and label as a number")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model)
    with options.data.open(newline="", encoding="utf-8-sig") as file:
        examples = [
            {**tokenizer(row["text"], truncation=True), "labels": int(row["label"])}
            for row in csv.DictReader(file)
        ]
    collate = DataCollatorWithPadding(tokenizer)
    starts = range(0, len(examples), BATCH_SIZE)[:CALIBRATION_BATCHES]
    calibration = [collate(examples[start : start + BATCH_SIZE]) for start in starts]

    model = qat.prepare(model, "w8a8", target="onnx", calibration=calibration)

    with tempfile.TemporaryDirectory() as checkpoints:
        arguments = TrainingArguments(
            checkpoints,
            max_steps=options.steps,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=1e-5,
            logging_steps=10,
        )
        Trainer(model, arguments, collate, train_dataset=examples).train()

    qat.export(qat.freeze(model), options.out, tokenizer=tokenizer)
    print(f"onnxruntime opens {options.out / 'model.onnx'}.")


if __name__ == "__main__":
    main()
