"""What a finished job says about itself: the content of `report.json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Number = float  # for the classes in which a field named "float" hides the type


class Figures(BaseModel):
    # Plain rounding to 2 bits can ruin a model so far that its perplexity is infinite, or NaN.
    # JSON has no such numbers, and a null would not be read back as one.
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Layer(Figures):
    """One row of the plan."""

    name: str
    kind: str
    parameters: int
    float_bytes: int
    bytes: int
    weight: str | None = None
    activation: str | None = None
    note: str | None = None
    """Why the layer stays float, or departs from the scheme."""
    error: float | None = None
    """The norm of the weight's distance from the float weight, over that weight's norm."""
    clipped: float | None = None
    """The share of weights outside the grid."""


class Stages(Figures):
    """One measure of each quantized model, from plain rounding to the file in its runtime."""

    rounded: float
    initial: float
    refitted: float | None = None
    """After the second fit on more examples, where a job made one and kept it."""
    trained: float
    exported: float | None


class Scores(Stages):
    float: Number


class Sizes(Figures):
    float: int
    exported: int


class Latencies(Figures):
    float: Number | None = None
    exported: Number | None = None


class PeakMemory(Figures):
    host: int
    """The resident set size of the job's process; with several ranks, of rank 0."""
    device: int | None = None
    """The tensors that the job allocated on one GPU. None if it used no GPU."""


class Verification(Figures):
    runtime: str
    passed: bool | None
    """None where the runtime is not installed."""
    mismatched_codes: int
    divergence: float | None = None
    """Of the file's outputs from the trained model's, in the unit of `Report.kl`."""
    divergence_bound: float | None = None
    notes: list[str] = []
    """Checks that did not run, and layers that the runtime runs in float."""


class Point(Figures):
    step: int
    loss: float | None = None
    kl: float | None = None
    """On the selection split, at the steps where a checkpoint was judged."""


class Outcome(Figures):
    """What the user asked for in place of a scheme, and what the exported file gives."""

    max_drop: float | None = None
    drop: float
    """Percent of perplexity, or else points of the metric. A gain is negative."""
    max_size: int | None = None
    met: bool


class Report(Figures):
    format_version: Literal[1] = 1
    name: str | None = None
    task: str
    scheme: str
    target: str
    metric: str
    examples: int
    scores: Scores
    kl: Stages
    changed_answers: float | None = None
    """The share of the final model's answers that differ from the float model's."""
    worst_kl: float | None = None
    """Of the final model, on the example or window where it is furthest from the float one."""
    outcome: Outcome | None = None
    size_bytes: Sizes
    latency_ms: Latencies
    verification: Verification
    backend: Literal["triton", "torch"]
    steps: int
    best_step: int
    seconds: float
    stage_seconds: dict[str, float] = {}
    """`seconds` by event stage, summed over the attempts of a resumed job."""
    peak_memory_bytes: PeakMemory | None = None
    """The maximum over the attempts of a resumed job."""
    layers: list[Layer]
    curve: list[Point] = []
    notes: list[str] = []
    """What the user should know of how the data was read."""
    samples: list[str] = []
    """A few texts that a quantized language model wrote."""
