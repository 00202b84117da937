"""Find the columns that a task needs, by their names or else by what they hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qatforge.errors import InputError

TEXT_NAMES = (
    *("text", "sentence", "content", "review", "body", "document", "comment", "tweet"),
    *("message", "utterance"),
)
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("anchor", "positive"),
)
LABEL_NAMES = ("label", "labels", "gold_label", "class", "target", "sentiment", "category", "y")
SAMPLE_ROWS = 200

Row = tuple[int, Sequence[Any]]
"""A row's place in its file, and its values."""


@dataclass(frozen=True)
class Table:
    """One file of rows, of any format. A column goes by its `key_of`."""

    name: str
    unit: str
    """What a row's place counts: "line" or "row"."""
    columns: list[str]
    read: Callable[[Sequence[str]], Iterator[Row]]
    """The values of some columns, from the first row on."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """The file's own names for the numbers in a column."""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def sample(self) -> dict[str, list[Any]]:
        """Each column's first values, blanks aside."""
        rows = [
            row for _, (_, row) in zip(range(SAMPLE_ROWS), self.read(self.columns), strict=False)
        ]
        return {
            column: [row[index] for row in rows if not is_blank(row[index])]
            for index, column in enumerate(self.columns)
        }

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def named(self, name: str, option: str) -> str:
        if key_of(name) not in self.columns:
            raise self.lacks(f'column "{name.strip()}"', option)
        return key_of(name)

    def lacks(self, what: str, option: str) -> InputError:
        return InputError(
            f"{self.name} has no {what}. Its columns are {listed(self.columns)}. "
            f"Choose one with {option}."
        )


def key_of(name: str) -> str:
    return "_".join(name.casefold().split())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(name[:60] if name.isprintable() else repr(name[:60]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def text_columns(table: Table, chosen: str | None) -> tuple[str, ...]:
    """One column, or two for pairs. `chosen` is "a" or "a,b"."""
    if chosen is not None:
        names = [chosen] if key_of(chosen) in table.columns else chosen.split(",", 1)
        return tuple(table.named(name, "--text-column") for name in names)
    for pair in PAIR_NAMES:
        if set(pair) <= set(table.columns):
            return pair
    known = [name for name in TEXT_NAMES if name in table.columns]
    if len(known) == 1 or "text" in known:
        return (known[0],)
    prose = [
        column
        for column, values in table.sample().items()
        if column not in LABEL_NAMES and 2 * sum(map(_is_prose, values)) > len(values)
    ]
    if len(prose) == 1:
        return (prose[0],)
    if prose:
        raise InputError(
            f"{table.name} has several columns of text: {listed(prose)}. "
            "Choose one with --text-column, or a pair as --text-column A,B."
        )
    raise table.lacks('column "text"', "--text-column")


def _is_prose(value: Any) -> bool:
    """Words with spaces between them, or a script that needs none. Not dates, ids or numbers."""
    if not isinstance(value, str):
        return False
    return 2 * sum(map(str.isalpha, value[:200])) > len(value[:200]) and (
        " " in value.strip() or not value.isascii()
    )
