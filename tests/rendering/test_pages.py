import math
import re
from html.parser import HTMLParser

import pytest
import reports
import yaml
from markdown_it import MarkdownIt

from qatforge.rendering import write_pages
from qatforge.rendering.loading import loading_lines
from qatforge.report import Point, Report
from qatforge.schemes import TARGETS


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def pages(report, folder):
    write_pages(report, folder)
    card = (folder / "README.md").read_text().split("---\n", 2)[2]
    card_html = MarkdownIt("commonmark").enable("table").render(card)
    return Page((folder / "report.html").read_text()), Page(card_html)


def test_both_pages_give_scores_sizes_plan_and_the_lines_that_load_the_file(tmp_path):
    for page in pages(reports.report(), tmp_path):
        for text in ("91.00%", "85.00%", "89.00%", "90.50%", "90.25%", "268 MB", "67.0 MB"):
            assert text in page.text
        for text in ("12.0 ms", "blocks.*.fc (3)", 'InferenceSession("model.onnx")', "Verified"):
            assert text in page.text
        assert page.tags.count("table") >= 2
    tags = yaml.safe_load((tmp_path / "README.md").read_text().split("---\n")[1])["tags"]
    assert {"w8a8", "onnx"} <= set(tags)


def test_the_report_has_curves_layers_and_the_graph_and_loads_nothing(tmp_path):
    (tmp_path / "graph.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    page, _ = pages(reports.report(), tmp_path)
    assert page.tags.count("polyline") == 2
    assert page.text.count("1.25%") == page.text.count("0.20%") == 3
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"]
    assert not {"script", "link"} & set(page.tags)


@pytest.mark.parametrize("text", [reports.SCRIPT, "a | b", "![x](http://x/y) *b* _i_ `c` &amp;"])
def test_users_text_stays_text(text, tmp_path):
    for page, plain in zip(
        pages(reports.report_saying(text), tmp_path),
        pages(reports.report_saying("plain"), tmp_path),
        strict=True,
    ):
        assert page.tags == plain.tags
        assert page.text.count(text) >= 4


def test_a_file_whose_runtime_is_absent_is_not_called_verified(tmp_path):
    whole = reports.report().model_dump()
    for measure in ("scores", "kl", "latency_ms"):
        whole[measure]["exported"] = None
    whole["verification"]["passed"] = None
    for page in pages(Report(**whole), tmp_path):
        assert "not installed" in page.text
        assert "Verified" not in page.text and "None" not in page.text


def test_a_ruined_model_and_an_untrained_one_still_have_pages(tmp_path):
    whole = reports.report(metric="perplexity", steps=0, best_step=0).model_dump()
    whole["scores"]["rounded"] = whole["kl"]["rounded"] = math.inf
    whole["curve"] = [Point(step=0, kl=math.inf)]
    page, _ = pages(Report(**whole), tmp_path)
    assert "inf" in page.text and "svg" not in page.tags
    assert not re.search(r'="[^"]*(nan|inf\b)', (tmp_path / "report.html").read_text())


def test_each_target_has_lines_of_its_own():
    assert len({loading_lines(reports.report(target=name)) for name in TARGETS}) == len(TARGETS)


def test_report_page_shows_stage_seconds_and_peak_memory(tmp_path):
    page, _ = pages(reports.report(), tmp_path)
    assert re.search(r"initialise\s+45\.0\s+60\.00%", page.text)
    assert "2.50 GB on the host, 1.20 GB on the GPU" in page.text


def test_report_page_renders_without_usage_fields(tmp_path):
    stored = reports.report().model_dump_json(exclude={"stage_seconds", "peak_memory_bytes"})
    page, _ = pages(Report.model_validate_json(stored), tmp_path)
    assert "1 min 15 s" in page.text
    assert "Time by stage" not in page.text and "Peak memory" not in page.text
