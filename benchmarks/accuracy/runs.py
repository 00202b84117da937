"""Every run of the comparison. Ours are plain commands, with the settings that their names give."""

from dataclasses import dataclass

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNTUNED = "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-160m"
BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OURS, GPTQ, AUTOROUND = "qatforge", "llm-compressor GPTQ", "AutoRound"


@dataclass(frozen=True)
class Run:
    model: str
    work: str
    who: str
    arguments: tuple[str, ...]
    seed: int = 0

    @property
    def name(self):
        return f"{self.model.partition('/')[2]} {self.work} {self.who} seed {self.seed}"


def _list_language_runs(model, bits):
    scheme = f"w{bits}a16"
    target = "compressed-tensors" if bits == 4 else "torch"
    yield Run(model, scheme, GPTQ, ("gptq", str(bits)))
    if bits == 4:
        yield Run(model, scheme, AUTOROUND, ("autoround", str(bits)))
    yield Run(model, scheme, OURS, ("--scheme", scheme, "--target", target))


RUNS = [
    *(run for bits in (4, 3, 2) for run in _list_language_runs(SMOL, bits)),
    Run(SMOL, "w4a16", "torchao QAT", ("torchao", "4")),
    Run(SMOL, "w4a16", f"{OURS} --time-budget", ()),  # of half the time that GPTQ took
    *(run for model in UNTUNED for run in _list_language_runs(model, 4)),
    Run(BERT, "w8a8", "onnxruntime", ()),
    Run(BERT, "w8a8", OURS, ()),
    *(
        Run(BERT, scheme, OURS, ("--scheme", scheme), seed)
        for scheme in ("w4a8", "w4a4")
        for seed in range(3)
    ),
    *(Run(BERT, "--max-drop 1", OURS, ("--max-drop", "1"), seed) for seed in range(3)),
]
