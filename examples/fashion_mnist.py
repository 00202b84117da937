"""Quantize a CNN of your own: train it, save it as .pt2, and submit it at three widths.

    apt-get install dataset-fashion-mnist
    qatforge serve &
    python examples/fashion_mnist.py

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatforge import Client

# The most accuracy, in points, that each scheme should lose.
ALLOWED_LOSS = {"w8a8": 0.3, "w4a4": 1.0, "w2a4": 3.0}
EPOCHS, BATCH = 4, 128


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Separable(nn.Module):
    """A depthwise and a pointwise convolution, with a shortcut where the shape allows one."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.depthwise = conv(inputs, inputs, 3, stride, groups=inputs)
        self.pointwise = conv(inputs, outputs, 1)
        self.residual = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.pointwise(F.relu(self.depthwise(x)))
        return F.relu(x + y if self.residual else y)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(1, 32, 3, stride=2)
        self.blocks = nn.Sequential(
            Separable(32, 32), Separable(32, 64, stride=2), Separable(64, 64), Separable(64, 64)
        )
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(F.relu(self.stem(images)))
        return self.head(features.mean((2, 3)))


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28).astype(np.float32) / 255
    return images, read("labels-idx1", 8).astype(np.int64)


def train_float(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = Net().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for epoch in range(EPOCHS):
        print(f"Training the float model: epoch {epoch + 1} of {EPOCHS}", flush=True)
        for rows in torch.randperm(len(images)).split(BATCH):
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()


def save_inputs(source: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, split in (("test", "t10k"), ("train", "train")):
        images, labels = read_split(source, split)
        np.savez(out / f"{name}.npz", images=images, labels=labels)
    model = train_float(torch.from_numpy(images), torch.from_numpy(labels))
    free_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (torch.zeros(2, 1, 28, 28),), dynamic_shapes=free_batch)
    torch.export.save(program, out / "model.pt2")


def main() -> int:
    parser = argparse.ArgumentParser(description="Quantize a small CNN on Fashion-MNIST.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("out/fashion-mnist"))
    options = parser.parse_args()
    out = options.out
    if not (out / "model.pt2").exists():
        if not (options.source / "train-images-idx3-ubyte.gz").exists():
            parser.error(f"{options.source} does not hold Fashion-MNIST. Name its folder: --source")
        save_inputs(options.source, out)

    client, missed = Client(options.url), False
    print("scheme  target   float  rounded  initial  exported   lost  allowed   bytes  seconds")
    for scheme, allowed in ALLOWED_LOSS.items():
        job = client.submit(
            model=out / "model.pt2", data=out / "train.npz", eval=out / "test.npz", scheme=scheme
        )
        job.wait().download(out / scheme, overwrite=True)
        report, scores = job.report, job.report.scores
        lost = 100 * (scores.float - scores.exported)
        missed |= lost > allowed
        print(
            f"{scheme:8}{report.target:7}{scores.float:7.2%}{scores.rounded:9.2%}"
            f"{scores.initial:9.2%}{scores.exported:10.2%}{lost:7.2f}{allowed:9.1f}"
            f"{report.size_bytes.exported:8}{report.seconds:9.0f}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
