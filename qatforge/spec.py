"""The job spec: every choice that a user can make about a job. It names no file."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    model_validator,
)

from qatforge.errors import InputError
from qatforge.schemes import TARGETS, Format, Rule, named_method, parse_scheme, resolve_scheme

TaskName = Literal[
    "text-classification", "causal-lm", "image-classification", "text-embedding", "tensors"
]
Parallel = Literal["ddp", "fsdp", "tensor"]
OptimizerName = Literal["adamw", "sgd", "lars", "lamb"]
Short = Annotated[str, StringConstraints(min_length=1, max_length=256)]


def _in_seconds(duration: object) -> object:
    if not isinstance(duration, str):
        return duration
    if not (typed := re.fullmatch(r"\s*([\d.]{1,12})\s*(s|sec|m|min|h|)\s*", duration.lower())):
        raise ValueError("write seconds, or a time such as 90s, 10m or 1.5h")
    return float(typed[1]) * {"m": 60, "h": 3600}.get(typed[2][:1], 1)


def _in_bytes(size: object) -> object:
    if isinstance(size, str) and not re.fullmatch(
        r"\s*[\d.]{1,16}\s*([kmgt]i?)?b?\s*", size.lower()
    ):
        raise ValueError("write bytes, or a size such as 30MB or 4.5GB")
    return (
        int(TypeAdapter(ByteSize).validate_python(size.strip())) if isinstance(size, str) else size
    )


Bytes = Annotated[
    int, Field(gt=0, le=10**15), BeforeValidator(_in_bytes, json_schema_input_type=str | int)
]
Seconds = Annotated[
    float, Field(gt=0, le=10**8), BeforeValidator(_in_seconds, json_schema_input_type=str | float)
]

MAY_CHANGE = {"name", "device", "devices", "parallel", "micro_batch_size", "recompute"}
"""The fields in which a job may differ from the one whose checkpoint it goes on from."""


class JobSpec(BaseModel):
    """A field left as None gets a default that suits the model, the task and the width."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    name: Short | None = Field(None, description="What the report and the dashboard call the job.")
    task: TaskName | None = Field(None, description="Inferred from the model if left out.")
    scheme: Short | None = Field(None, description="Such as w8a8, w4a16, fp8 or q4_0.")
    target: Short | None = Field(None, description="What loads the file.")
    max_drop: float | None = Field(
        None,
        ge=0,
        le=10**6,
        description="Points of accuracy, or percent of perplexity, to give up.",
    )
    max_size: Bytes | None = Field(None, description="The largest file, such as 30MB.")
    time_budget: Seconds | None = Field(None, description="The job's time, such as 90s or 10m.")
    group_size: int | None = Field(None, ge=2, le=65_536, description="Weights to each scale.")
    weight_method: Short | None = Field(None, description="Such as channel_wise_abs_max or lsq.")
    activation_method: Short | None = Field(None, description="Such as abs_max, lsq or pact.")
    paddle: bool = Field(False, description="Use PaddlePaddle's rounding and initial state.")
    graph: bool | None = Field(None, description="Quantize the torch.export graph.")
    record_outputs: bool = Field(False, description="Record the range of each layer's output.")
    skip: tuple[Short, ...] = Field((), max_length=1000, description="Layers that stay float.")
    rules: tuple[Rule, ...] = Field((), max_length=1000, description="Exceptions to the scheme.")

    text_column: Short | None = Field(None, description="The column that holds the text.")
    label_column: Short | None = Field(None, description="The column that holds the labels.")
    max_length: int | None = Field(None, ge=2, le=2**20, description="Tokens in each example.")

    steps: int | None = Field(None, ge=0, le=10**8, description="Gradient steps after PTQ.")
    batch_size: int | None = Field(None, ge=1, le=2**20, description="Examples in each step.")
    lr: float | None = Field(None, gt=0, le=1000, description="The weights' peak learning rate.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides the splits and the data's order.")
    device: str | None = Field(None, pattern=r"^(cpu|cuda(:\d{1,3})?)$", description="cpu or cuda.")

    optimizer: OptimizerName = Field("adamw", description="What updates the weights.")
    lora_rank: int | None = Field(None, ge=1, le=4096, description="Train low-rank changes only.")
    precision: Literal["fp32", "bf16", "fp16"] | None = Field(
        None, description="Of the training passes. Weights and scales stay fp32."
    )
    devices: int | None = Field(None, ge=1, le=4096, description="GPUs, or processes on a CPU.")
    parallel: Parallel | None = Field(None, description="How several devices share the work.")
    micro_batch_size: int | None = Field(
        None, ge=1, le=2**20, description="Examples in each pass. A step adds up its passes."
    )
    recompute: bool | None = Field(None, description="Recompute activations, to save memory.")
    deterministic: bool = Field(False, description="Repeat to the byte on a GPU, more slowly.")

    @property
    def asks_for_outcome(self) -> bool:
        return self.max_drop is not None or self.max_size is not None

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        """Refuse, before any work, what no model could make right."""
        if self.target is not None and self.target not in TARGETS:
            resolve_scheme("w8a8", self.target)
        if self.scheme is not None:
            resolve_scheme(self.scheme, self.target or "torch", self.group_size)
        if self.asks_for_outcome and (self.scheme or self.group_size):
            raise InputError(
                "--max-drop and --max-size choose the widths. "
                "Leave out --scheme and --group-size, or pin single layers with --rule."
            )
        choices: tuple[JobSpec | Rule, ...] = (self, *self.rules)
        for choice in choices:
            if choice.scheme is not None:
                parse_scheme(choice.scheme, choice.group_size)
            for method in filter(None, (choice.weight_method, choice.activation_method)):
                named_method(method, Format())
        return self
