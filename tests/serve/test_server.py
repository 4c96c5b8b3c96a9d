import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from maxqwen.cli import serve as command
from maxqwen.engine import generate
from maxqwen.engine.remote import transfer, wire
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights
from maxqwen.serve import guard
from tests.serve.servers import AUTHORIZED, MESSAGES, MODEL, SLOTS, bound, fresh_engine, nudged, requests, until

ASK = {"prompt": [3, 4], "seed": [0], "max_new_tokens": 2}
ROUTES = {
    ("GET", "/health"): None,
    ("GET", "/v1/models"): None,
    ("POST", "/v1/chat/completions"): {"messages": MESSAGES, "max_tokens": 1},
    ("POST", "/generate"): {"requests": [ASK]},
    ("GET", "/weights"): None,
    ("PUT", "/weights"): "not weights",
    ("GET", "/docs"): None,
}


def statuses(server, headers=None):
    return [server.stranger.request(*route, json=body, headers=headers).status_code for route, body in ROUTES.items()]


def snapshot(seed, version):
    return transfer.Snapshot(named_weights(nudged(seed)), version)


def put(server, content):
    return server.http.put("/weights", content=content)


def sample(server, asked, **fields):
    body = {"requests": [wire.Ask.of(request).model_dump() for request in asked], **fields}
    return [json.loads(line) for line in server.http.post("/generate", json=body).text.split("\n") if line]


def tokens_of(answers):
    return [[each["tokens"] for each in a["completions"]] for a in sorted(answers, key=lambda a: a["request"])]


def native_tokens(weights, asked):
    return [[completion.tokens for completion in group] for group in generate(fresh_engine(weights), asked)]


def test_a_token_that_is_set_is_required_and_without_one_weights_stay_closed(server, serve):
    allowed, wrong = [200, 200, 200, 200, 200, 413, 404], {"authorization": "Bearer wrong"}
    assert statuses(server, AUTHORIZED) == allowed
    assert statuses(server) == statuses(server, wrong) == [401] * 7
    assert statuses(server, AUTHORIZED | {"host": "proxy.example"}) == allowed
    tokenless = serve(token=None)
    assert statuses(tokenless, {"host": "rebound.example"}) == [403] * 7
    for headers in (None, AUTHORIZED, {"authorization": "Bearer None"}, {"authorization": "Bearer"}):
        assert statuses(tokenless, headers) == [200, 200, 200, 200, 403, 403, 404]


def test_bad_addresses_are_refused_before_the_model_loads(monkeypatch):
    monkeypatch.delenv("MAXQWEN_TOKEN", raising=False)
    monkeypatch.setattr(command, "engine_from_options", None)
    with bound() as taken:
        taken.listen()
        for option, message in (
            ("--host=0.0.0.0", "needs a token: set MAXQWEN_TOKEN"),
            ("--host=::", "needs a token"),
            ("--port=70000", "not from 0 to 65535"),
            (f"--port={taken.getsockname()[1]}", "cannot listen on 127.0.0.1"),
        ):
            with pytest.raises(UserError, match=message):
                command.main([MODEL, option])


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 10_000, 400, "Invalid JSON"),
        (pickle.dumps(ASK), 400, "Invalid JSON"),
        ({"stop": ["\ud800"]}, 400, "Invalid JSON"),
        ({"prompt": []}, 400, "0 prompt tokens"),
        ({"prompt": [1] * 49}, 400, "49 prompt tokens"),
        ({"prompt": [512]}, 400, "vocabulary"),
        ({"prompt": [-1]}, 400, "vocabulary"),
        ({"prompt": [1.5]}, 400, "prompt.0"),
        ({"max_new_tokens": 49}, 400, "49 new tokens"),
        ({"samples": 10**9}, 400, "samples"),
        ({"seed": [-1]}, 400, "seed"),
        ({"temperature": float("nan")}, 400, "temperature"),
        (json.dumps({"requests": [ASK] * 21}).encode(), 400, "21 sequences"),
        (json.dumps({"requests": [ASK | {"samples": 1024}] * 280}).encode(), 400, "286,720 sequences"),
        ({"samples": 20}, 400, "holds at most 20"),
        (json.dumps({"requests": [ASK], "checksum": "0"}).encode(), 409, "other weights"),
        ([b" " * 2**16] * 17, 413, "1,048,576 bytes"),  # in chunks, with no length declared
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_and_never_reaches_the_engine(server, body, status, named):
    content, steps = json.dumps({"requests": [ASK, ASK | body]}) if isinstance(body, dict) else body, server.steps
    response = server.http.post("/generate", content=content, headers={"content-type": "application/json"})
    assert response.status_code == status and named in response.json()["error"]["message"]
    assert server.health()["waiting"] == 0 and server.steps == steps


def test_the_queue_counts_the_sequences_of_all_routes(serve):
    server = serve()

    def post(samples, **fields):
        return server.http.post("/generate", json={"requests": [ASK | {"samples": n} for n in samples], **fields})

    with ThreadPoolExecutor(2) as pool, server.held():
        taken = [pool.submit(post, [SLOTS, 12])]
        until(lambda: server.health()["waiting"] == 12)
        assert post([2, 3]).status_code == 503
        assert server.http.post("/v1/chat/completions", json={"messages": MESSAGES, "n": 5}).status_code == 503
        taken.append(pool.submit(post, [4]))
        until(lambda: server.health()["waiting"] == 16)
    assert [call.result().status_code for call in taken] == [200, 200]
    checksum = put(server, transfer.send(snapshot(0, 1))).json()["checksum"]
    assert post([1024] * 280, checksum=checksum).status_code == 400


def test_a_form_that_a_web_page_could_post_is_refused(server):
    body = json.dumps({"requests": [ASK]})
    assert server.http.post("/generate", content=body, headers={"content-type": "text/plain"}).status_code == 415


def test_a_failed_transfer_leaves_the_old_weights_serving(serve, monkeypatch):
    server, old, asked = serve(), snapshot(0, 1), requests(2)
    assert put(server, transfer.send(old)).json()["checksum"] == old.checksum
    delta, full = (b"".join(transfer.send(snapshot(1, 2), base)) for base in (old, None))
    stranger = transfer.Snapshot(snapshot(2, 1).weights, 1, "another run's version 1")
    assert put(server, transfer.send(snapshot(1, 2), stranger)).status_code == 409
    for stream in (delta, full):
        flipped = bytearray(stream)
        flipped[len(stream) // 2] ^= 1
        assert put(server, bytes(flipped)).status_code == put(server, stream[:-1]).status_code == 400
    assert put(server, pickle.dumps({"weights": np.zeros(3)})).status_code == 413

    head = f"PUT /weights HTTP/1.1\r\nhost: x\r\nauthorization: {AUTHORIZED['authorization']}\r\n"
    half = f"{head}content-length: {len(delta)}\r\n\r\n".encode() + delta[: len(delta) // 2]
    with socket.create_connection(("127.0.0.1", server.port), 20) as leaving:
        leaving.sendall(half)
        until(lambda: server.health()["updating"])
        assert tokens_of(sample(server, asked)) == native_tokens(nudged(0), asked)  # even while it arrives
    until(lambda: not server.health()["updating"])
    monkeypatch.setattr(guard, "SILENCE_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.port), 20) as stalling:
        stalling.sendall(half)
        assert b" 408 " in stalling.recv(100)
    monkeypatch.undo()

    assert tokens_of(sample(server, asked, checksum=old.checksum)) == native_tokens(nudged(0), asked)
    assert put(server, delta).json()["version"] == 2
    assert tokens_of(sample(server, asked)) == native_tokens(nudged(1), asked) != native_tokens(nudged(0), asked)


def test_an_update_waits_for_running_sequences_and_goes_ahead_of_the_queue(serve):
    server, old, asked = serve(), snapshot(0, 1), requests(1, samples=SLOTS, max_new_tokens=40)
    put(server, transfer.send(old))
    with ThreadPoolExecutor(8) as pool:
        with server.held():
            running = pool.submit(sample, server, asked)
            until(lambda: server.health()["running"])
            waiting = [pool.submit(sample, server, asked) for _ in range(3)]
            pinned = pool.submit(sample, server, asked, checksum=old.checksum)
            until(lambda: server.health()["waiting"] == 4 * SLOTS)
            update = pool.submit(put, server, transfer.send(snapshot(1, 2)))
            until(lambda: server.worker._update)
            assert server.health()["version"] == 1 and not update.done()
        assert update.result().json()["version"] == 2
        assert [call.result()[0]["version"] for call in (running, *waiting)] == [1, 2, 2, 2]
    assert tokens_of(running.result()) == native_tokens(nudged(0), asked)
    assert tokens_of(waiting[0].result()) == native_tokens(nudged(1), asked)
    assert pinned.result()[0]["error"]["status"] == 409


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_server_whose_engine_breaks_tells_its_clients_and_stops(serve):
    server = serve()
    server._step = lambda _: 1 / 0
    assert sample(server, requests(1))[0]["error"]["status"] == 503
    until(lambda: not server.thread.is_alive())
