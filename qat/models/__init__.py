"""Load an admitted model: a Hugging Face or timm folder, or a torch.export program."""

from pathlib import Path

from qatforge.qat.models.loaded import Loaded
from qatforge.qat.models.programs import load_program
from qatforge.spec import TaskName

__all__ = ["Loaded", "load_model"]


def load_model(path: Path, task: TaskName | None = None, *, read_weights: bool = True) -> Loaded:
    """Load the float model.

    Args:
        path: What `admit_model` returned.
        task: If None, the model decides it.
        read_weights: If False, a folder's weights are checked by name and shape only, and the
            model is on the meta device.
    """
    if not path.is_dir():
        return load_program(path, task)
    from qatforge.qat.models.folders import load_folder  # transformers is slow to import

    return load_folder(path, task, read_weights)
