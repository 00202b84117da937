"""Admit a model: a checked folder that holds only the files that are safe to load."""

import json
import re
import shutil
from pathlib import Path

from qatforge.errors import InputError
from qatforge.intake.archives import LIMITS, Limits, contents, emptied, is_archive, unpack, unwrap
from qatforge.intake.configs import checked_settings, read_json
from qatforge.intake.program import admit_program
from qatforge.intake.weights import PICKLE_SUFFIXES, check_safetensors, pickle_refusal

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
SETTINGS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
PLAIN_FILES = (
    "tokenizer.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "normalizer.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "modules.json",
    # Most licences ask to travel with what is derived from the model.
    *(f"{name}{suffix}" for name in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")),
)
# What sentence-transformers puts after the encoder.
SENTENCE_MODULES = (
    "[0-9]_Pooling/config.json",
    "[0-9]_Dense/config.json",
    f"[0-9]_Dense/{WEIGHTS}",
)
_SHARD = re.compile(r"\w[\w.-]{0,200}\.safetensors")
_KINDS = "a Hugging Face or timm folder (or a zip or tar of it), a hub name, or a .pt2 file"


def model_files(folder: Path) -> list[Path]:
    """The files of a model folder that a job reads. Raises if they cannot make a model."""
    if (folder / ADAPTER).exists():
        raise InputError(
            f"The model is an adapter ({ADAPTER}). Merge it into its base model with "
            "merge_and_unload(), and save that."
        )
    weights = _weight_files(folder)
    if not (folder / "config.json").is_file():
        raise InputError(f"The model folder has no config.json. Give {_KINDS}.")
    patterns = (*SETTINGS, *PLAIN_FILES, *SENTENCE_MODULES)
    others = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return [*filter(Path.is_file, others), *weights]


def unwrap_model(path: Path) -> Path:
    """The model itself, where a folder only wraps it."""
    if not path.is_dir():
        return path
    inside = contents(path := unwrap(path))
    return inside[0] if len(inside) == 1 and inside[0].suffix.lower() == ".pt2" else path


def admit_model(path: Path, scratch: Path, limits: Limits = LIMITS) -> Path:
    """Check a folder, an archive or a .pt2 file, and return what may be loaded, in `scratch`."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {_KINDS}.")
    if is_archive(path):
        path = unpack(path, emptied(scratch / "unpacked-model"), limits)
    path = unwrap_model(path)
    if path.is_dir():
        return _admit_folder(path, emptied(scratch / "admitted-model"))
    if path.suffix.lower() == ".pt2":
        destination = emptied(scratch / "admitted-model") / "model.pt2"
        admit_program(path, destination)
        return destination
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise pickle_refusal(path)
    if path.suffix.lower() == ".safetensors":
        check_safetensors(path)
        raise InputError(f"{path.name} holds only weights. Give its folder, with config.json.")
    raise InputError(f"By its suffix, {path.name} is not a model that can be read. Give {_KINDS}.")


def _admit_folder(folder: Path, admitted: Path) -> Path:
    for source in model_files(folder):
        target = admitted / source.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        if source.suffix == ".safetensors":
            check_safetensors(source)
            target.symlink_to(source.resolve())
        elif source.name in SETTINGS:
            target.write_text(json.dumps(checked_settings(source), indent=2))
        else:
            shutil.copyfile(source, target)
    return admitted


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        return [folder / INDEX, *_shards(folder)]
    for path in contents(folder):
        if path.suffix.lower() in PICKLE_SUFFIXES and path.name != "training_args.bin":
            raise pickle_refusal(path)
    raise InputError(f"The model folder has no {WEIGHTS}. Give {_KINDS}.")


def _shards(folder: Path) -> list[Path]:
    index = read_json(folder / INDEX)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not places or not isinstance(places, dict):
        raise InputError(f"{INDEX} has no weight_map. Save the model again.")
    names = sorted(set(map(str, places.values())))
    for name in names:
        if not _SHARD.fullmatch(name):
            raise InputError(
                f"{INDEX} names {name[:200]!r}, which is not a safetensors file beside it. "
                "Save the model again with save_pretrained()."
            )
        if not (folder / name).is_file():
            raise InputError(f"The model is incomplete: {name} is missing. Copy it again.")
    return [folder / name for name in names]
