import shutil

import pytest
import reports

from qatforge.cli.folder import open_folder
from qatforge.cli.order import read_order
from qatforge.errors import InputError

JOB, OTHER = {"model": "a", "steps": 1}, {"model": "b", "group_size": 32, "steps": 1}


def stage(folder):
    folder.staging.mkdir()
    (folder.staging / "model.onnx").write_text("weights")
    (folder.staging / "report.json").write_text(reports.report().model_dump_json())


def test_a_checkpoint_holds_the_folder_for_its_job(tmp_path):
    with open_folder(tmp_path, JOB) as folder:
        folder.work.mkdir()
        folder.remember(checkpointed=True)
    with pytest.raises(InputError, match="differs in --group-size, MODEL"):
        open_folder(tmp_path, OTHER).__enter__()
    with open_folder(tmp_path, JOB) as folder:
        assert folder.work.exists()
    (tmp_path / "model.onnx").write_text("the user's own")
    with pytest.raises(InputError, match="other files"):
        open_folder(tmp_path, JOB).__enter__()


def test_a_start_that_was_killed_leaves_the_folder_free(tmp_path):
    with open_folder(tmp_path / "live", JOB) as folder:
        folder.work.mkdir()
        shutil.copytree(folder.path, tmp_path / "killed")
    with open_folder(tmp_path / "killed", OTHER) as folder:
        assert not folder.work.exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_folder(tmp_path, JOB) as folder:
        with pytest.raises(InputError, match="Another run"):
            open_folder(tmp_path, JOB).__enter__()
        stage(folder)
        assert folder.publish() == reports.report()


def test_a_move_that_was_cut_short_is_completed(tmp_path):
    with open_folder(tmp_path, JOB) as folder:
        stage(folder)
        folder.remember(files=["model.onnx", "report.json"])
        (folder.staging / "model.onnx").replace(tmp_path / "model.onnx")
    with open_folder(tmp_path, JOB) as folder:
        assert folder.result() == reports.report()
    assert not folder.staging.exists()


def test_a_result_is_kept_until_its_files_are_taken_away(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with open_folder(tmp_path, JOB) as folder:
        stage(folder)
        folder.publish()
    for name in ("report.json", "model.onnx"):
        with pytest.raises(InputError, match="another job"):
            open_folder(tmp_path, OTHER).__enter__()
        (tmp_path / name).unlink()
    with open_folder(tmp_path, OTHER) as folder:
        assert folder.result() is None


def test_a_job_is_known_by_the_content_of_its_files(model, tmp_path):
    def identity(model, data):
        return read_order(None, {"model": str(model), "data": str(data)}).identity()

    data = tmp_path / "train.txt"
    data.write_text("one")
    first = identity(model, data)
    model, data = model.rename(tmp_path / "moved"), data.rename(tmp_path / "moved.txt")
    assert identity(model, data) == first
    data.write_text("another")
    assert identity(model, data) != first


def test_a_hidden_folder_that_is_not_a_jobs_is_left_alone(tmp_path):
    kept = tmp_path / ".qatforge" / "work"
    kept.mkdir(parents=True)
    with pytest.raises(InputError, match="is not a job's"):
        open_folder(tmp_path, JOB).__enter__()
    assert kept.exists()
