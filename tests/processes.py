"""Real processes for tests, forked from one that has imported the engine and run nothing.

What they run must be importable, so it lives in `rank_programs.py`.
"""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "qatforge.qat.job",
        "qatforge.qat.targets.onnx.files",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.bert.modeling_bert",
        "transformers.models.llama.modeling_llama",
    ]
)


def in_process(function, *arguments):
    """Its result, or else the exit code of a process that was killed."""
    return on_ranks(0, function, *arguments)[0]


def on_ranks(count, function, *arguments):
    """The result of each rank of a gloo group."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _context.Process(target=_rank, args=(index, count, folder, function, arguments))
            for index in range(count or 1)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(280)
        finally:
            for process in processes:
                process.kill()
        errors = [path.read_text() for path in sorted(folder.glob("*.error"))]
        assert not errors, "\n".join(errors)
        paths = (folder / f"{index}.result" for index in range(len(processes)))
        return [
            pickle.loads(path.read_bytes()) if path.exists() else process.exitcode
            for path, process in zip(paths, processes, strict=True)
        ]


def _rank(index, count, folder, function, arguments):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    try:
        if count:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=count)
        (folder / f"{index}.result").write_bytes(pickle.dumps(function(*arguments)))
        if count:
            dist.barrier()
    except BaseException:
        (folder / f"{index}.error").write_text(traceback.format_exc())
    os._exit(0)
