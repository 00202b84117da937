"""Runners lend each other their GPUs. Here the GPUs are only names, which is all that they use."""

import json
import os
import re

import serving
from serving import ok, until


def test_a_job_gets_as_many_gpus_as_it_asks_for_and_shares_none(tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.touch(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "a,b"}
    with serving.serve(tmp_path, workers=None, environment=environment) as server:

        def submit(**request):
            return server.submit(text_column="environment", **request)

        def gpus(job):
            printed = until(lambda: re.search(r"^\{.*\}$", server.log(job), re.MULTILINE))
            return json.loads(printed[0])["CUDA_VISIBLE_DEVICES"]

        def cancel(job):
            ok(server.http.post(f"/v1/jobs/{job}/cancel"))

        small = submit(steps=10**6, lr=0.05)
        assert gpus(small) in ("a", "b")
        large = submit(steps=10**6, lr=0.05, devices=2)
        server.wait(large, lambda job: job["stage"] == "load")
        assert "pid" not in server.log(large)
        cancel(small)
        assert gpus(large) == "a,b"

        later = submit()
        server.wait(large, lambda job: (job["step"] or 0) > 30)
        assert server.job(later)["status"] == "queued"
        cancel(large)
        assert server.wait(later)["status"] == "succeeded" and gpus(later) in ("a", "b")
        assert "Waiting for other jobs" in str(server.events(large))

        refused = server.wait(submit(devices=3))
        assert (refused["fault"], refused["attempts"]) == ("input", 1)
        assert "its worker has 2 GPUs" in refused["error"]
