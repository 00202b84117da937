"""Classify images. A model with no classes, such as a backbone, is judged by its values."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qatforge.errors import InputError
from qatforge.qat.data.images import Images, Prepare
from qatforge.qat.data.labels import Classes
from qatforge.qat.models import Loaded
from qatforge.qat.tasks.base import Setup, try_model
from qatforge.qat.tasks.measures import ClassMeasure, ValueMeasure
from qatforge.qat.tasks.rows import RowTask
from qatforge.qat.tasks.tensors import arguments_of

MODES = {1: "L", 3: "RGB"}


class ImageClassification(RowTask):
    name = "image-classification"
    selection_rows = 256
    calibration_rows = 128
    held_out_rows = 512

    def __init__(self, setup: Setup) -> None:
        loaded, classes = setup.loaded, None
        if loaded.example_inputs is None:
            argument, prepare = "pixel_values", by_processor(loaded)
            if loaded.task == self.name:
                classes = Classes.of(loaded.config)
        else:
            argument, prepare = _by_program(loaded)
            output = try_model(loaded, loaded.example_inputs, "its own example")
            if output.ndim == 2 and output.shape[1] > 1:
                classes = Classes([f"LABEL_{index}" for index in range(output.shape[1])])
            setup.notes.append(
                "The program gets pixels from 0 to 1. If it was trained on normalised ones, "
                "give those as an .npz file instead."
            )
        self._has_classes = classes is not None
        super().__init__(setup, lambda it: Images(it, setup.spec, classes, argument, prepare))

    def _fit_to_model(self, setup: Setup) -> None:
        output = try_model(setup.loaded, self.data.inputs(np.arange(2)), self.data.name)
        # A program's row of numbers is known to be classes only by the labels.
        if self.scored.labelled or (self._has_classes and setup.loaded.task == self.name):
            self.measure = ClassMeasure.for_output(output, self.scored.labelled)
        else:
            self.measure = ValueMeasure()


def by_processor(loaded: Loaded) -> Prepare:
    if loaded.processor is None or loaded.model.main_input_name != "pixel_values":
        raise InputError(
            "The model folder has no image preprocessor. Add it with processor.save_pretrained(), "
            "or give the model's inputs as an .npz file with --task tensors."
        )
    timm_size = getattr(loaded.processor, "data_config", {}).get("input_size", (3,))
    mode = MODES.get(getattr(loaded.config, "num_channels", timm_size[0]), "RGB")
    return lambda image, _: loaded.processor(
        [image.convert(mode)], return_tensors="pt"
    ).pixel_values[0]


def _by_program(loaded: Loaded) -> tuple[str, Prepare]:
    (name, argument), *others = arguments_of(loaded).items()
    shape = argument.shape or ()
    is_float = argument.dtype is not None and argument.dtype.is_floating_point
    if others or len(shape) != 4 or shape[1] not in MODES or not is_float:
        raise InputError(
            "The program does not take one float batch of images, (batch, 1 or 3, height, width). "
            "Give its inputs as an .npz or safetensors file."
        )
    return name, partial(_pixels, shape[1:])


def _pixels(shape: tuple[int | None, ...], image: Image.Image, place: str) -> Tensor:
    channels, height, width = shape
    if image.size != (width or image.width, height or image.height):
        raise InputError(
            f"{place} is {image.width} x {image.height}, and the program takes {width or 'any'} x "
            f"{height or 'any'}. Resize the images as you did for training."
        )
    pixels = np.atleast_3d(np.array(image.convert(MODES[channels or 3])))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255
