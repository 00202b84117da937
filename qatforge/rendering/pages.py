"""`report.html` and the model card, and the templates that the dashboard shares with them."""

import base64
import re
from pathlib import Path

import jinja2

from qatforge.rendering import charts, summary, tables, units
from qatforge.rendering.loading import loading_lines
from qatforge.report import Report


def templates(*packages: str) -> jinja2.Environment:
    """The report's templates, after those of `packages`. All text in HTML is escaped."""
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "qatforge.rendering")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(
        charts=charts, summary=summary, tables=tables, units=units, loading_lines=loading_lines
    )
    environment.filters["markdown"] = _as_markdown_text
    return environment


def write_pages(report: Report, out: Path) -> None:
    """Write `report.html` and `README.md` into `out`. The page embeds `graph.svg`, if any."""
    picture = out / "graph.svg"
    graph = None
    if picture.exists():
        # As an image, an SVG can run no script and load nothing.
        graph = f"data:image/svg+xml;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    environment = templates()
    for template, name in (("report.html", "report.html"), ("card.md", "README.md")):
        text = environment.get_template(template).render(report=report, graph=graph)
        (out / name).write_text(text, encoding="utf-8")


def _as_markdown_text(text: str) -> str:
    """Character references, since renderers disagree on which backslash escapes they honour."""
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", lambda match: f"&#{ord(match[0])};", one_line)
