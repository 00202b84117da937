"""Draws graphs as one self-contained SVG: a step a row, with the quantizers marked."""

from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement, tostring

from torch import nn

from qatforge.errors import InputError
from qatforge.qat.graph.module import Graph
from qatforge.qat.graph.recipe import refs

MAX_ROWS = 2000
_LANES, _WIDTH, _LINE, _GAP, _TOP = 70, 380, 15, 12, 36
_COLOURS = {"plain": "#f4f4f5", "end": "#dbeafe", "quantized": "#fed7aa", "recorded": "#dcfce7"}
_INK = "#27272a"
_LONGEST_LINE = 54


@dataclass
class _Box:
    lines: list[str]
    look: str = "plain"
    sources: set[int] = field(default_factory=set)


def draw(graph: nn.Module, after: nn.Module | None = None) -> str:
    """A float, prepared or frozen graph, or one before and after quantization side by side."""
    columns = {"": graph} if after is None else {"Before": graph, "After": after}
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", fill=_INK)
    svg.attrib |= {"font-family": "monospace", "font-size": "11"}
    SubElement(svg, "title").text = "The model's graph. Orange steps are quantized."
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    width, height = _LANES + _WIDTH + _GAP, 0
    for index, (heading, model) in enumerate(columns.items()):
        if not isinstance(model, Graph):
            raise InputError("Only a graph can be drawn. Use to_graph, or prepare with graph=True.")
        column = SubElement(svg, "g", transform=f"translate({index * width + _LANES})")
        SubElement(column, "text", {"y": "22", "font-size": "15"}).text = heading
        height = max(height, _draw_column(column, _boxes(model)))
    width *= len(columns)
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return tostring(svg, encoding="unicode")


def _boxes(graph: Graph) -> list[_Box]:
    """Steps on sizes, indices and stored tensors get no box; lines run through them."""
    recipe = graph._recipe
    plan = getattr(graph, "quantization_plan", None)
    sites = {site.module: site for site in plan.sites} if plan else {}
    boxes = [_Box([name], "end") for name in recipe.inputs]
    behind = {name: {index} for index, name in enumerate(recipe.inputs)}
    for step in recipe.steps:
        sources = {index for name in step.reads for index in behind[name]}
        behind[step.name] = set() if step.op == "sym_size" else sources
        if step.kind == "tensor" or step.rank is None:
            continue
        box = _Box(
            [step.op or f"{step.target}: {recipe.layers[step.target].type}"], sources=sources
        )
        if step.kind == "module" and (site := sites.get(step.target)):
            methods = {"weight": site.weight, "input": site.input, "output": site.output}
            used = {role: method for role, method in methods.items() if method}
            box.lines += [f"{role}: {method}" for role, method in used.items()]
            if used:
                only_recorded = all(method.observe_only for method in used.values())
                box.look = "recorded" if only_recorded else "quantized"
        behind[step.name] = {len(boxes)}
        boxes.append(box)
    if len(boxes) > MAX_ROWS:
        return [*boxes[:MAX_ROWS], _Box([f"and {len(boxes) - MAX_ROWS} more steps"], "end")]
    returned = {index for name in refs(recipe.output) for index in behind[name]}
    return [*boxes, _Box(["output"], "end", returned)]


def _draw_column(column: Element, boxes: list[_Box]) -> int:
    middles: list[int] = []
    top = _TOP
    for index, box in enumerate(boxes):
        height = _LINE * len(box.lines) + 7
        middles.append(top + height // 2)
        for source in sorted(box.sources):
            reach = min(14 + 7 * (index - source), _LANES + 15)
            start, end = middles[source], middles[index]
            around = f"M0 {start}C{-reach} {start} {-reach} {end} 0 {end}"
            straight = f"M{_WIDTH // 2} {top - _GAP}v{_GAP}m-3 -5l3 5l3 -5"
            path = straight if source == index - 1 else f"{around}m-5 -3l5 3l-5 3"
            SubElement(column, "path", d=path, fill="none", stroke=_INK)
        group = SubElement(column, "g", {"class": box.look, "transform": f"translate(0 {top})"})
        size = {"width": str(_WIDTH), "height": str(height)}
        SubElement(group, "rect", size, rx="4", fill=_COLOURS[box.look], stroke="#a1a1aa")
        for number, line in enumerate(box.lines, 1):
            # XML has no escape for control characters.
            line = "".join(letter if letter.isprintable() else "?" for letter in line)
            short = line if len(line) <= _LONGEST_LINE else f"…{line[1 - _LONGEST_LINE :]}"
            SubElement(group, "text", x="8", y=str(_LINE * number)).text = short
        top += height + _GAP
    return top
