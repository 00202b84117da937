"""Load a Hugging Face or timm folder with transformers, and infer its task."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from qatforge.errors import InputError
from qatforge.intake.configs import read_json
from qatforge.qat.models.loaded import Loaded
from qatforge.qat.models.weight_headers import (
    find_stored_dtype,
    has_tokenizer_files,
    read_weight_headers,
)
from qatforge.spec import TaskName

AUTO_CLASSES: dict[TaskName, str] = {
    "text-classification": "AutoModelForSequenceClassification",
    "causal-lm": "AutoModelForCausalLM",
    "image-classification": "AutoModelForImageClassification",
    "text-embedding": "AutoModel",
    "tensors": "AutoModel",
}
TEXT_TASKS = ("text-classification", "causal-lm", "text-embedding")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def load_folder(folder: Path, task: TaskName | None, read_weights: bool) -> Loaded:
    config = _load_config(folder)
    has_tokenizer = has_tokenizer_files(folder)
    task = task or _infer_task(config, folder, has_tokenizer)
    if task in TEXT_TASKS and not has_tokenizer:
        raise InputError(
            "The model folder has no tokenizer. Add it with tokenizer.save_pretrained(), "
            "or give token ids as an .npz file with --task tensors."
        )
    model = _load_weights(folder, config, task, read_weights)
    tokenizer = _load_tokenizer(folder, model, task) if has_tokenizer else None
    stored_dtype = find_stored_dtype(read_weight_headers(folder))
    return Loaded(model, task, tokenizer, _load_processor(folder, model), stored_dtype, folder)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """transformers raises every kind of error on files that it cannot use, after a long log."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if "allocate memory" in str(error):
            raise MemoryError(str(error)) from error
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"transformers cannot load {what}: {cause} Check that from_pretrained() reads the "
            "folder, and save it again."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _load_config(folder: Path) -> Any:
    settings = read_json(folder / "config.json")
    model_type = settings.get(
        "model_type", "timm_wrapper" if "pretrained_cfg" in settings else None
    )
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"config.json has the model_type {model_type!r:.100}, which transformers "
            f"{transformers.__version__} does not have. Export the model as .pt2 instead."
        )
    with _reading("config.json"):
        return transformers.AutoConfig.from_pretrained(folder, **_LOCAL)


def _architecture(config: Any) -> str:
    return str(config.architectures[0]) if config.architectures else ""


def _infer_task(config: Any, folder: Path, has_tokenizer: bool) -> TaskName:
    architecture = _architecture(config)
    if config.model_type == "timm_wrapper":
        has_head = read_json(folder / "config.json").get("num_classes")
        return "image-classification" if has_head else "tensors"
    if architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    if "ForImageClassification" in architecture:
        return "image-classification"
    if (folder / "modules.json").exists():
        return "text-embedding"
    if config.is_encoder_decoder:
        return "tensors"
    if (
        architecture
        in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    ):
        return "causal-lm"
    reads_only_text = has_tokenizer and not (folder / "preprocessor_config.json").exists()
    if reads_only_text and architecture.endswith(("Model", "ForMaskedLM")):
        return "text-embedding"
    return "tensors"


def _model_class(config: Any, task: TaskName) -> Any:
    """The class that was saved, where the task does not ask for a head of its own."""
    architecture = _architecture(config)
    if task == "tensors" or architecture.endswith("EncoderModel"):
        saved = getattr(transformers, architecture, None)
        if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
            return saved
    return getattr(transformers, AUTO_CLASSES[task])


def _load_weights(folder: Path, config: Any, task: TaskName, read_weights: bool) -> Any:
    with _reading(f"the model for {task}"):
        model, found = _model_class(config, task).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            device_map=None if read_weights else "meta",
            use_safetensors=True,
            use_kernels=False,  # transformers would download code from the hub to replace layers
            ignore_mismatched_sizes=True,  # to name them below
            output_loading_info=True,
            **_LOCAL,
        )
    if mismatched := sorted(key for key, *_ in found["mismatched_keys"]):
        raise InputError(
            f"{len(mismatched)} weights, such as {mismatched[0]}, do not have the shape that "
            "config.json gives them. Save the config and the weights together."
        )
    # transformers fills missing weights at random. Only an embedder's pooler is never read.
    unread = {key for key in found["missing_keys"] if key.startswith("pooler.")}
    if missing := sorted(set(found["missing_keys"]) - unread):
        raise InputError(
            f"The model lacks {len(missing)} weights that {task} needs, such as {missing[0]}. "
            "Give a whole model that was trained for this task, or choose another with --task."
        )
    for key in unread:
        torch.nn.init.zeros_(model.get_parameter(key))
    return model.eval()


def _load_tokenizer(folder: Path, model: Any, task: TaskName) -> Any:
    with _reading("the tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL)
    if task == "text-classification" and getattr(model.config, "pad_token_id", None) is None:
        # A decoder finds its last token by this id, and refuses batches without it.
        padding = tokenizer.pad_token_id
        model.config.pad_token_id = tokenizer.eos_token_id if padding is None else padding
    return tokenizer


def _load_processor(folder: Path, model: Any) -> Any:
    described = (folder / "preprocessor_config.json").exists()
    sees_images = model.main_input_name == "pixel_values"
    if not (described or model.config.model_type == "timm_wrapper"):
        return None
    with _reading("the preprocessor"):
        auto = transformers.AutoImageProcessor if sees_images else transformers.AutoProcessor
        return auto.from_pretrained(folder, **_LOCAL)
