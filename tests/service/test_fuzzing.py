import re
import subprocess
import sys

import pytest
import serving
from serving import ok

SHORT = ["--phases=fuzzing", "--max-examples=6"]
LONG = ["--phases=coverage,fuzzing,stateful", "--max-examples=100", "--max-time=90"]


@pytest.mark.parametrize(
    "effort", [SHORT, pytest.param(LONG, marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_schemathesis_finds_no_server_error(tmp_path, state, effort):
    # No worker, so that made-up model names never reach a hub.
    with serving.serve(tmp_path, workers=0, **state) as server:
        secret = server.create_key()
        caller = serving.Caller(server.url, secret)
        caller.submit(data=ok(caller.upload("dataset", {"a.csv": b"a,b"}))["id"])
        command = [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *("run", f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {secret}"),
            "--checks=not_a_server_error,content_type_conformance,response_schema_conformance",
            *("--seed=0", "--generation-database=none", "--suppress-health-check=all", *effort),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 50
        assert '"ERROR"' not in server.api.output.read_text()
