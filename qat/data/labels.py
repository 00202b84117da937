"""Match the data's labels, numbers or names, to the model's own classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from qatforge.errors import InputError
from qatforge.qat.data.columns import LABEL_NAMES, Table, is_blank, listed
from qatforge.qat.data.sources import Source

NO_LABEL = -1
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?")
_WORD_GAP = re.compile(r"[\s_]+|\b-\b")
_YES_OR_NO = {"false": 0, "no": 0, "true": 1, "yes": 1}


def spelling(label: Any) -> str:
    """One form for "Not_Spam", "not spam." and "NOT-SPAM", and one for 1, "1.0" and "1e0"."""
    text = unicodedata.normalize("NFKC", str(label)).casefold().strip()
    if _NUMBER.fullmatch(text):
        return f"{float(text):.15g}"
    return _WORD_GAP.sub(" ", text).rstrip(".") or text


class Classes:
    """A model's classes, by every name that means just one of them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None where the outputs are not one distribution: a regression, or several labels."""
        if config.num_labels < 2 or config.problem_type not in (
            None,
            "single_label_classification",
        ):
            return None
        return cls([str(name) for _, name in sorted(config.id2label.items())])

    @property
    def are_unnamed(self) -> bool:
        return all(name == f"LABEL_{index}" for index, name in enumerate(self.names))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        own = [(spelling(name), index) for index, name in enumerate(self.names)]
        # ImageNet's names are lists of synonyms, and its folders are named by WordNet id.
        others = [
            (spelling(part), i) for i, name in enumerate(self.names) for part in name.split(",")
        ]
        if len(own) == 1000 and own[0][0].startswith("tench"):
            from timm.data import ImageNetInfo

            others += [(name, index) for index, name in enumerate(ImageNetInfo().label_names())]
        if not all(name.lstrip("-").isdigit() for name, _ in own):
            others += [(str(index), index) for index in range(len(own))]
        if len(own) == 2 and self.are_unnamed:
            others += _YES_OR_NO.items()
        numbers: dict[str, int] = {}
        for pairs in (set(others), own):
            counts = Counter(name for name, _ in pairs)
            numbers |= {name: index for name, index in pairs if counts[name] == 1}
        return numbers

    def find(self, label: Any) -> int | None:
        return self._numbers.get(spelling(label))

    def unknown(self, place: str, label: Any) -> InputError:
        return InputError(
            f"{place}: {label!r:.80} is not one of the model's labels, which are "
            f"{listed(self.names)}, or their numbers from 0 to {len(self.names) - 1}. "
            "Change it, or remove the labels to score by agreement with the float model."
        )


class Labels:
    """Reads the labels of one source, which must be given on every row or on none."""

    def __init__(self, source: Source, classes: Classes | None, chosen: str | None) -> None:
        self._source, self._chosen = source, chosen
        self._classes = classes if source.scored else None
        self._seen: dict[str, int] = {}
        self._file_names: list[str] = []
        self._first_blank: str | None = None
        self._any_given = False

    def column(self, table: Table, taken: Sequence[str]) -> list[str]:
        """The table's label column, or nothing. Call it before reading each table."""
        if self._classes is None:
            return []
        others = [column for column in table.columns if column not in taken]
        column = next((name for name in LABEL_NAMES if name in others), None)
        if self._chosen is not None:
            column = table.named(self._chosen, "--label-column")
        elif column is None and len(others) == 1:
            values = table.sample()[others[0]]
            if len(values) > len(set(map(str, values))) and self._all_known(values):
                column = others[0]
        if column is None and others:
            self._source.notes.append(
                f"{table.name} has no label column, so the score is agreement with the float "
                f"model. For accuracy, choose one of {listed(others)} with --label-column."
            )
        # A data set may number its classes in another order than the model does.
        names = table.class_names.get(column or "", [])
        self._file_names, self._seen = names if self._all_known(names) else [], {}
        return [column] if column else []

    def _all_known(self, labels: Sequence[Any]) -> bool:
        assert self._classes is not None
        return None not in map(self._classes.find, labels)

    def is_sum(self, cells: Sequence[Any]) -> bool:
        """Whether the label's cell holds a number that is no label."""
        is_number = bool(cells and _NUMBER.fullmatch(spelling(cells[0])))
        return is_number and not self._all_known(cells)

    def read(self, table: Table, row: int, cells: Sequence[Any]) -> int:
        """`cells` holds the value of what `column` returned."""
        label = cells[0] if cells else None
        number = self._seen.get(key := repr(label))
        if number is None:
            number = self._seen[key] = self._number(label, table.place(row))
        return number

    def _number(self, label: Any, place: str) -> int:
        if self._classes is not None and not is_blank(label):
            is_index = type(label) is int and 0 <= label < len(self._file_names)
            number = self._classes.find(self._file_names[label] if is_index else label)
            if number is not None:
                self._any_given = True
                return number
            if spelling(label) != str(NO_LABEL):  # what public test sets put for a hidden label
                raise self._classes.unknown(place, label)
        self._first_blank = self._first_blank or place
        return NO_LABEL

    def finish(self) -> bool:
        """Whether the source is labelled."""
        if self._any_given and self._first_blank:
            raise InputError(
                f"{self._first_blank}: the row has no label, and others have one. "
                "Label it or remove it, or remove all the labels."
            )
        return self._any_given
