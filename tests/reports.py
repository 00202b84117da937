"""Reports for the tests of what draws them."""

from qatforge.report import Layer, Point, Report

SCRIPT = "<script>alert(1)</script>"


def layer(name, **fields):
    defaults = {"kind": "linear", "parameters": 1000, "float_bytes": 4000, "bytes": 1000}
    return Layer(name=name, **defaults | {"weight": "int8 per channel"} | fields)


def report(**fields):
    defaults = {
        "name": "reviews",
        "task": "text-classification",
        "scheme": "w8a8",
        "target": "onnx",
        "metric": "accuracy",
        "examples": 872,
        "scores": {
            "float": 0.91,
            "rounded": 0.85,
            "initial": 0.89,
            "trained": 0.905,
            "exported": 0.9025,
        },
        "kl": {"rounded": 0.3, "initial": 0.02, "trained": 0.011, "exported": 0.012},
        "size_bytes": {"float": 268_000_000, "exported": 67_000_000},
        "latency_ms": {"float": 30.0, "exported": 12.0},
        "verification": {"runtime": "onnxruntime 1.32", "passed": True, "mismatched_codes": 0},
        "backend": "torch",
        "steps": 30,
        "best_step": 20,
        "seconds": 75.0,
        "stage_seconds": {"load": 3.0, "initialise": 45.0, "train": 18.0, "verify": 9.0},
        "peak_memory_bytes": {"host": 2_500_000_000, "device": 1_200_000_000},
        "layers": [layer(f"blocks.{index}.fc", error=0.0125, clipped=0.002) for index in range(3)],
        "curve": [Point(step=step, loss=1 / step, kl=0.1 / step) for step in range(1, 31)],
    }
    return Report(**defaults | fields)


def report_saying(text):
    """With `text` wherever a user's model, data or options could put it."""
    layers = [layer(text, note=text, error=0.1, clipped=0.0)]
    return report(name=text, layers=layers, notes=[f"The label {text} is new."], samples=[text])
