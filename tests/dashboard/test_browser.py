import re
import zipfile

import cheap_job
import pytest
import reports
import serving
from playwright.sync_api import expect

from qatforge.rendering import write_pages
from qatforge.spec import JobSpec


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def user(server, page, request):
    """A tenant of the test's own, signed in."""
    key = server.create_key(request.node.name[:30])
    page.goto(server.url)
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("heading", name="New job")).to_be_visible()
    return serving.Caller(server.url, key)


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name, exact=True).click()
    return started.value.path()


def test_submit_and_download_with_no_key(page, tmp_path):
    model = serving.model_folder(tmp_path / "bert")
    (model / "pytorch_model.bin").write_bytes(b"never sent")
    (tmp_path / "train.csv").write_text("text\nfine\n")
    with serving.serve(tmp_path / "open") as server:
        page.goto(server.url)
        page.locator("[data-role=model] select").select_option("folder")
        fields = page.locator("#new-job [name]").evaluate_all("all => all.map(one => one.name)")
        assert sorted(fields) == sorted(JobSpec.model_fields)
        page.get_by_label("Model folder").set_input_files(model)
        page.get_by_label("Training data file").set_input_files(tmp_path / "train.csv")
        page.get_by_label("Scheme").fill("int4")
        for section in ("Training", "Layers and methods"):
            page.get_by_text(section, exact=True).click()
        page.get_by_label("Steps").fill("4")
        page.get_by_label("Skip").fill("a\nb")
        page.get_by_label("Rules").fill('[{"name": "fc", "skip": true}]')
        page.get_by_role("button", name="Start").click()
        expect(page.locator("#new-job [role=alert]")).to_contain_text('no scheme "int4"')

        page.get_by_label("Scheme").fill("w4a8")
        page.get_by_role("button", name="Start").click()
        expect(page.locator("#status")).to_have_text("succeeded")

        expect(page.locator("h1").first).to_have_text("bert")
        expect(page.locator(".scores")).to_contain_text("90.00%")
        (job,) = server.get("/v1/jobs")["items"]
        assert job["request"]["skip"] == ["a", "b"] and job["request"]["rules"][0]["skip"]
        (sent,) = server.get("/v1/models")["items"]
        names = [file["name"] for file in sent["files"]]
        assert names == ["bert/config.json", "bert/model.safetensors"]
        with zipfile.ZipFile(download(page, "Download")) as archive:
            assert archive.namelist() == ["model.bin", "report.html", "report.json"]
            assert archive.read("model.bin") == cheap_job.expected(0, 4)


def test_the_curve_grows_until_the_job_is_cancelled_and_deleted(page, user):
    job = user.submit(steps=5000, lr=0.05, name="slow")
    page.get_by_role("link", name="slow").click()
    line = page.locator("polyline")
    first = line.get_attribute("points")
    expect(line).not_to_have_attribute("points", first)
    expect(page.locator(".layers")).to_contain_text("int8 channel")

    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("cancelled")
    assert user.job(job)["status"] == "cancelled"
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#list")).to_have_text("No jobs yet.")


def test_names_stay_text_in_every_view_and_jobs_are_compared(page, user):
    user.upload("dataset", {"<img src=x onerror=alert(2)>.csv": b"text\nfine\n"})
    user.submit(name="other", scheme="w4a8")
    user.wait(user.submit(name=reports.SCRIPT))
    page.get_by_role("link", name=reports.SCRIPT).click()
    expect(page.locator("#view h1")).to_have_text(reports.SCRIPT)
    assert download(page, "model.bin").read_bytes() == cheap_job.expected(0, 3)

    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".mark")).to_have_count(4)
    page.get_by_role("row", name="other").get_by_role("checkbox").uncheck()
    expect(page.locator(".mark title")).to_have_text([re.compile(re.escape(reports.SCRIPT))] * 2)

    page.get_by_role("link", name="New job").click()
    expect(page.locator("[data-role=data]")).to_contain_text("<img src=x onerror=alert(2)>.csv")
    assert page.locator("#view img, #view script, #list script").count() == 0


def test_a_key_is_needed_and_shows_its_own_jobs_alone(page, user, server):
    theirs = server.tenant("other").submit(name="secret", steps=0)
    for path in ("list", "new", "compare", f"jobs/{theirs}", f"jobs/{theirs}/files.zip"):
        assert server.http.get(f"/dashboard/{path}").status_code == 401
        answer = user.http.get(f"/dashboard/{path}")
        assert answer.status_code == (404 if theirs in path else 200)
        assert "secret" not in answer.text

    with page.context.new_page() as second_tab:
        second_tab.goto(server.url)
        expect(second_tab.get_by_label("Key")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Key").fill("wrong")
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("dialog [role=alert]")).to_contain_text("unknown or revoked")
    assert not page.context.cookies() and page.evaluate("sessionStorage.length") == 0


def test_the_report_shows_names_as_text_in_light_and_dark(page, tmp_path):
    write_pages(reports.report_saying(reports.SCRIPT), tmp_path)
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(reports.SCRIPT)
    expect(page.locator(".layers td").first).to_have_text(reports.SCRIPT)
    expect(page.get_by_text(f"The label {reports.SCRIPT}")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    for scheme, colour in (("light", "rgb(246, 246, 244)"), ("dark", "rgb(16, 17, 20)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
