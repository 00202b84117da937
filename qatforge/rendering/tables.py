"""A table as plain text cells, and the tables of a plan."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qatforge.rendering import units
from qatforge.report import Layer


@dataclass(frozen=True)
class Table:
    """Cells hold users' text as it came. Whatever draws them escapes them."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()
    """The columns that are set flush right."""
    bars: dict[str, Sequence[float | None]] = field(default_factory=dict)
    """For a column, the values that a page draws as bars beside its cells."""

    def trimmed(self, *unwanted: str) -> "Table":
        """Without these columns, or any that is empty."""
        kept = [
            index
            for index, column in enumerate(self.columns)
            if column not in unwanted
            and any(row[index] not in ("", units.MISSING) for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table([self.columns[index] for index in kept], rows, self.numeric, self.bars)


class PlanRow(NamedTuple):
    layer: str
    kind: str
    weight: str
    input: str
    size: str
    note: str


def plan_rows(layers: Sequence[Layer], *, grouped: bool = True) -> list[PlanRow]:
    """Each layer's formats. Layers that differ only in an index share a row, if `grouped`."""
    groups: dict[PlanRow, list[Layer]] = defaultdict(list)
    for layer in layers:
        row = PlanRow(
            re.sub(r"(?<=[._])\d+(?=\.|$)|^\d+", "*", layer.name) if grouped else layer.name,
            layer.kind.replace("_", " "),
            layer.weight or ("float" if layer.parameters else "none"),
            layer.activation or "float",
            "",
            layer.note or "",
        )
        groups[row].append(layer)
    return [
        row._replace(
            layer=f"{row.layer} ({len(group)})" if len(group) > 1 else group[0].name,
            size=units.size(sum(layer.bytes for layer in group)),
        )
        for row, group in groups.items()
    ]


def plan_table(layers: Sequence[Layer]) -> Table:
    columns = [name.capitalize() for name in PlanRow._fields]
    return Table(columns, plan_rows(layers), ["Size"]).trimmed()


def plan_sentence(layers: Sequence[Layer]) -> str:
    """How much of the model is quantized, and the size to expect."""
    quantized = [layer for layer in layers if layer.weight]
    share = sum(layer.parameters for layer in quantized) / max(
        1, sum(layer.parameters for layer in layers)
    )
    before = units.size(sum(layer.float_bytes for layer in layers))
    after = units.size(sum(layer.bytes for layer in layers))
    return (
        f"Quantized: {len(quantized)} of {len(layers)} layers, {share:.1%} of the parameters. "
        f"Expected size: {after}, from {before}."
    )


def layer_table(layers: Sequence[Layer]) -> Table:
    """What quantization did to each weight."""
    measured = [layer for layer in layers if layer.error is not None]
    rows = [
        [
            layer.name,
            layer.weight or "float",
            f"{layer.parameters:,}",
            units.percent(layer.error),
            units.percent(layer.clipped),
        ]
        for layer in measured
    ]
    columns = ["Layer", "Weight", "Parameters", "Error", "Clipped"]
    return Table(columns, rows, columns[2:], {"Error": [layer.error for layer in measured]})
