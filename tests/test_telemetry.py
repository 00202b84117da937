import os
import subprocess
import sys


def test_onnxruntime_reports_to_nobody(tmp_path):
    """With its telemetry on, it keeps a device id and a queue of events in the home folder."""
    code = "import os, qatforge; assert os.environ['ORT_DISABLE_TELEMETRY']; import onnxruntime"
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
