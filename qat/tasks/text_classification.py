"""Classify sentences or pairs of them. Rerankers and multi-label models are judged by value."""

from qatforge.qat.data.labels import Classes
from qatforge.qat.data.sentences import Sentences
from qatforge.qat.data.tokenizing import max_length
from qatforge.qat.tasks.base import Setup
from qatforge.qat.tasks.measures import ClassMeasure, ValueMeasure
from qatforge.qat.tasks.rows import RowTask


class TextClassification(RowTask):
    name = "text-classification"

    def __init__(self, setup: Setup) -> None:
        loaded, spec = setup.loaded, setup.spec
        classes, length = Classes.of(loaded.config), max_length(loaded, spec.max_length)
        super().__init__(
            setup,
            lambda source: Sentences(
                source, loaded, spec, length, coarse=setup.on_gpu, classes=classes
            ),
        )

    def _fit_to_model(self, setup: Setup) -> None:
        has_classes = Classes.of(setup.loaded.config) is not None
        self.measure = ClassMeasure(self.scored.labelled) if has_classes else ValueMeasure()
        if not has_classes:
            self.notes.append("The model picks no single class, so labels are not read.")
