"""Embed sentences. What counts is the direction of the pooled vector."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatforge.errors import InputError
from qatforge.intake.configs import read_json
from qatforge.qat.data.sentences import Sentences
from qatforge.qat.data.tokenizing import DEFAULT_LENGTH, max_length
from qatforge.qat.tasks.base import Setup
from qatforge.qat.tasks.batches import Batch
from qatforge.qat.tasks.measures import Tally, ValueMeasure
from qatforge.qat.tasks.rows import RowTask

# sentence-transformers' names, and its older flags for them.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def pool(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    """[batch, tokens, width] to [batch, width], with padding on either side."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    place, count = mask.cumsum(1) * mask, mask.sum(1, keepdim=True)
    by_mode = {"cls": place == 1, "lasttoken": place == count, "weightedmean": place}
    weights = by_mode.get(mode, mask).float()
    total = weights.sum(1, keepdim=True)
    weights = weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (hidden * weights[..., None]).sum(1)


class CosineMeasure(ValueMeasure):
    """On unit vectors the relative squared error is 2 - 2 cos."""

    metric = "cosine"

    def __init__(self, modes: list[str]) -> None:
        self._modes = modes

    def values(self, output: Tensor, batch: Batch) -> Tensor:
        assert batch.mask is not None
        return F.normalize(
            torch.cat([pool(output.float(), batch.mask, it) for it in self._modes], 1)
        )

    def loss(self, outputs: Any, references: Any, batch: Batch) -> Tensor:
        return super().loss(outputs[:1], references[:1], batch)

    def tally(self, output: Tensor, reference: Tensor, batch: Batch) -> Tally:
        sums = super().tally(output, reference, batch)
        return sums._replace(value=sums.weight - sums.kl / 2)


class TextEmbedding(RowTask):
    name = "text-embedding"

    def __init__(self, setup: Setup) -> None:
        loaded, spec = setup.loaded, setup.spec
        usual = _settings(loaded.path, "sentence_bert_config.json").get("max_seq_length")
        length = max_length(
            loaded, spec.max_length, usual if type(usual) is int else DEFAULT_LENGTH
        )
        super().__init__(
            setup,
            lambda source: Sentences(
                source, loaded, spec, length, coarse=setup.on_gpu, pairs=False
            ),
        )

    def _fit_to_model(self, setup: Setup) -> None:
        settings = _settings(setup.loaded.path, "*_Pooling/config.json")
        named = settings.get("pooling_mode") or []
        modes = list(named) if isinstance(named, list) else [named]
        modes = modes or [
            it for it, flag in POOLINGS.items() if settings.get(f"pooling_mode_{flag}")
        ]
        if unknown := [mode for mode in modes if str(mode) not in POOLINGS]:
            raise InputError(
                f"The model's pooling, {unknown[0]!r:.60}, is not one of {', '.join(POOLINGS)}. "
                "Give token ids as an .npz file with --task tensors."
            )
        if not modes:
            self.notes.append("The model names no pooling, so the mean of its tokens is compared.")
        self.measure = CosineMeasure(modes or ["mean"])


def _settings(folder: Path, pattern: str) -> dict[str, Any]:
    return next((dict(read_json(path)) for path in sorted(folder.glob(pattern))), {})
