import re
from pathlib import Path

import pytest
import serving
from serving import Caller, ok, problem

from qatforge.errors import InputError
from qatforge.service import keys
from qatforge.service.tables import keys as keys_table

PUBLIC = {"/healthz", "/readyz"}
SHA256 = "ab" * 32


def routes(caller):
    for path, methods in caller.get("/openapi.json")["paths"].items():
        for method in methods:
            yield method.upper(), path


def test_every_route_refuses_a_call_without_a_valid_key(server, alice):
    walked = [route for route in routes(alice) if route[1] not in PUBLIC]
    assert len(walked) > 20
    for stranger in (Caller(server.url), Caller(server.url, "qf_wrong")):
        for method, path in walked:
            response = stranger.http.request(method, re.sub(r"{\w+}", "x", path), content=b"{")
            assert "key" in problem(response, 401), (method, path)
            assert response.headers["www-authenticate"] == "Bearer"
        for path in PUBLIC:
            ok(stranger.http.get(path))


def test_no_route_shows_or_changes_another_tenants_things(alice, new_tenant):
    data = ok(alice.upload("dataset", {"a.csv": b"a,b"}))
    job = alice.wait(alice.submit(data=data["id"]))
    ok(alice.http.post("/v1/uploads", json={"sha256": SHA256, "size": 9}))
    ids = {"models": alice.model, "datasets": data["id"], "jobs": job["id"]}
    secrets = [*ids.values(), alice.get("/v1/usage")["tenant"]]
    stored, bob = alice.stored(), new_tenant()

    for method, path in routes(alice):
        owned = ids.get(path.removeprefix("/v1/").split("/")[0])
        url = path.format(id=owned, name="model.bin", sha256=SHA256)
        response = bob.http.request(method, url, headers={"Upload-Offset": "0"})
        if "{" in path:
            problem(response, 404)
            assert method != "GET" or alice.http.get(url).is_success
        else:
            assert response.status_code < 500
            assert not [secret for secret in secrets if secret in response.text], path
    for request in ({"model": alice.model}, {"model": "acme/tiny", "eval": data["id"]}):
        problem(bob.http.post("/v1/jobs", json=request), 404)
    assert (alice.job(job["id"]), alice.stored()) == (job, stored)


def test_a_browsers_cookie_only_reads_and_ends_with_its_key(server):
    with server.backend.database.write() as connection:
        key, secret = keys.create_key(connection, "browser")
    owner, browser = Caller(server.url, secret), Caller(server.url)
    header = owner.http.post("/v1/session").headers["set-cookie"]
    assert "HttpOnly" in header and "SameSite=strict" in header and secret not in header
    browser.http.cookies = owner.http.cookies
    assert browser.get("/v1/usage")["tenant"] == "browser"
    problem(browser.http.post("/v1/jobs", json={"model": "acme/tiny"}), 401)
    (cookie,) = owner.http.cookies.values()
    problem(Caller(server.url, cookie).http.get("/v1/usage"), 401)

    with server.backend.database.write() as connection:
        stored = str(connection.execute(keys_table.select()).all())
        assert secret not in stored and cookie not in stored
        assert keys.revoke_key(connection, key.id).revoked
        with pytest.raises(InputError, match="No key has that id"):
            keys.revoke_key(connection, "key_0")
    problem(owner.http.get("/v1/usage"), 401)
    problem(browser.http.get("/v1/usage"), 401)


def test_without_keys_only_local_programs_are_served_until_a_key_exists(tmp_path):
    with serving.serve(tmp_path, workers=0, requests_per_second=0.001, request_burst=8) as server:
        for headers in (
            {"Host": "rebound.example"},
            {"Host": "localhost.example:8000"},
            {"Origin": "https://page.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"X-Forwarded-For": "203.0.113.7"},
        ):
            assert "need a key" in problem(server.http.get("/v1/jobs", headers=headers), 403)
        for headers in ({"Origin": server.url}, {"Host": "localhost:9"}, {"Host": "[::1]:9"}):
            ok(server.http.get("/v1/jobs", headers=headers))
        server.submit()

        owner, other = server.tenant("default"), server.tenant("other")
        problem(server.http.get("/v1/jobs"), 401)
        assert len(owner.get("/v1/jobs")["items"]) == 1

        responses = [owner.http.get("/v1/usage") for _ in range(3)]
        assert [response.status_code for response in responses] == [200, 200, 429]
        assert responses[-1].headers["retry-after"]
        ok(other.http.get("/v1/usage"))


def test_beyond_loopback_a_key_is_required_and_the_first_is_printed_once(tmp_path):
    with serving.serve(tmp_path, workers=0, host="0.0.0.0") as server:
        secret = server.api.expect(r"only once: (\S+)")[1]
        problem(server.http.get("/v1/jobs"), 401)
        assert server.api.terminate() == 0
        server.start()
        assert "only once" not in server.api.output.read_text()
        ok(Caller(server.url, secret).http.get("/v1/jobs"))


def test_the_api_and_the_runner_never_load_torch(server, alice):
    alice.wait(alice.submit())
    for pid in (server.api.popen.pid, server.api.running("runner")[0].pid):
        libraries = Path(f"/proc/{pid}/maps").read_text()
        assert "pydantic_core" in libraries and "libtorch" not in libraries
