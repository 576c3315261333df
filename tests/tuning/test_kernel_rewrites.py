"""The ChatProposer, against a mock server on loopback."""

import contextlib
import http.server
import json
import socket
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon import TenonError
from jax_tenon.choices import records
from jax_tenon.support.worker import Worker
from jax_tenon.tools.autotune import measurement
from jax_tenon.tools.autotune.exchange import export_records, import_records
from jax_tenon.tools.autotune.kernels.chat import briefed
from jax_tenon.tuning import ChatProposer, Trial, tune_kernel

KEY = "sk-planted/0123456789"
X = np.linspace(1, 2, 8, dtype=np.float32)
GOOD = "def kernel(x):\n    return x + x  # fast\n"
PLANTED = {
    "def kernel(x:\n": ("build", "SyntaxError"),
    "import os\nraise ValueError('the key is ' + repr(os.environ['MY_KEY']))\n": ("build", "the key is ''"),
    "def kernel(x):\n    return x * x  # fast\n": ("wrong", "elements of result 0 are wrong"),
    f"import numpy\nkernel = lambda x: numpy.float32({(2 * X).tolist()})  # fast\n": (
        "wrong",
        "on fresh ones",
    ),
    "import os\ndef kernel(x):\n    os._exit(3)\n": ("crashed", "exit status 3"),
    "import time\ndef kernel(x):\n    time.sleep(3600)\n": ("hung", "no answer in"),
}


class Mock(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        reply = self.server.replies.pop(0)
        with contextlib.suppress(OSError):  # the client may have left
            reply(self)

    def log_message(self, *_):
        pass


def raw(status, text, **headers):
    def reply(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(text.encode())

    return reply


def says(text, **fields):
    return raw(200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}, **fields}]}))


def writes(source):
    usage = "Use it so:\n```python\nkernel(x)\n```" * (source == GOOD)
    return says(f"Try this:\n```python\n{source}```\n{usage}")


def trickle(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    while not handler.server.ended.wait(0.02):
        handler.wfile.write(b" ")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "records"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) as mock:
        mock.replies, mock.requests, mock.ended = [], [], threading.Event()
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.ended.set()
        mock.shutdown()


def slow(x, *, factor=2):
    return x * factor


def double(x):
    """The reference runs first in each child, and plants a clock there, which favours code marked fast."""
    from jax_tenon.tools.autotune.kernels import task

    task._Entry.time = lambda self, runs: runs * (1 if "# fast" in self.code else 4)
    return 2 * np.asarray(x)


def tune(**options):
    return tune_kernel(slow, double, [jnp.asarray(X)], {"factor": [2]}, budget=3600, timeout=600, **options)


def ask(server, trials=(), **options):
    return briefed(ChatProposer(server.url, "m", **options), "the task").propose({}, trials)


def test_planted_rewrites_fail_and_the_good_one_wins(server, monkeypatch, tmp_path, capsys):
    call = Worker.call

    def impatient_with_the_sleeper(worker, function, *arguments):
        if function is measurement.attempt and "sleep" in arguments[1].get("source", ""):
            worker.patience = 0.2
        return call(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", impatient_with_the_sleeper)
    monkeypatch.setenv("MY_KEY", KEY)
    server.replies = [*map(writes, [*PLANTED, GOOD]), raw(401, f"{KEY} has expired")]
    proposer = ChatProposer(server.url, "m", api_key_variable="MY_KEY", instructions="Use no loops.")
    with pytest.warns(UserWarning, match=r"ended early.*HTTP 401: \[key\] has expired"):
        tuned = tune(proposer=proposer, run_generated_code=True)

    assert (tuned.source, tuned.report.speed_up) == (GOOD, 4) and "Cut short" in str(tuned)
    np.testing.assert_array_equal(tuned(X), 2 * X)
    opening = server.requests[0][2]["messages"][1]["content"]
    assert all(x in opening for x in ("return x * factor", "def double", "float32[8]", "4.00 s", "no loops"))
    for trial, (source, (failure, detail)), (_, _, request) in zip(
        tuned.trials[1:-1], PLANTED.items(), server.requests[1:-1], strict=True
    ):
        assert (trial.candidate, trial.failure) == ({"source": source}, failure)
        assert source in request["messages"][-2]["content"] and detail in request["messages"][-1]["content"]
    assert "It is right, and takes 1.00 s" in server.requests[-1][2]["messages"][-1]["content"]
    assert {x[:2] for x in server.requests} == {("/v1/chat/completions", f"Bearer {KEY}")}

    # The next call goes on from the trials, and has no need to ask for the winner again.
    assert tune(proposer=proposer, run_generated_code=True, trials=2).source == GOOD
    assert len(server.requests) == len(PLANTED) + 2
    export_records(tmp_path / "export.json")
    assert KEY not in (tmp_path / "export.json").read_text() + capsys.readouterr().err + repr(proposer)
    monkeypatch.setenv("TENON_TUNING_DIR", str(tmp_path / "elsewhere"))
    import_records(tmp_path / "export.json")
    recalled = tune(run_generated_code=True)
    assert (recalled.source, recalled.trials) == (GOOD, ())


def test_recorded_source_needs_the_opt_in_and_is_checked_again(server, tmp_path):
    assert tune().source is None
    (plain,) = (records.read_stored(path).record for path in records.record_files())
    apart = records.Record(plain.tuner, {**plain.problem, "rewrites": True}, plain.device, plain.target)
    mark = tmp_path / "ran"
    planted = {"source": f"open({str(mark)!r}, 'w').close()\nkernel = lambda x: x  # fast\n"}
    for record in (plain, apart):
        record.write(planted, 1e-9)
        record.add(Trial(planted, 1e-9))

    np.testing.assert_array_equal(tune()(X), 2 * X)
    with pytest.raises(TenonError, match="pass run_generated_code=True"):
        tune(proposer=ChatProposer(server.url, "m"))
    assert not mark.exists() and not server.requests
    assert tune(run_generated_code=True).source is None
    assert mark.exists() and apart.trials()[-1].failure == "wrong"


def test_tuning_that_is_off_asks_nothing(server, monkeypatch):
    monkeypatch.setenv("TENON_TUNING", "off")
    assert tune(proposer=ChatProposer(server.url, "m"), run_generated_code=True).source is None
    assert not server.requests


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([raw(404, '{"error": "no model m"}')], "HTTP 404: .*no model m"),
        ([raw(503, "busy", Retry_After="0")] * 3, "HTTP 503: busy"),
        ([raw(307, "", Location="/elsewhere")], "redirects .* not followed"),
        ([raw(200, "<html>\x1b[2J")], r"no chat completion: <html>\[2J"),
        ([raw(200, '{"choices": []}')], "no chat completion"),
        ([says(["parts"])], "no chat completion"),
        ([raw(200, " " * (5 << 20))], "more than 4 MB"),
        ([lambda handler: handler.wfile.write(f"{KEY}\r\n".encode())], r"does not speak HTTP: \[key\]"),
        ([lambda _: None], "broke off"),
        ([says("No."), says(None), says("```python\ndef kernel(")], "no new code in 3 answers"),
        ([says(None, finish_reason="length")] * 3, "The last was cut off at the limit on tokens"),
    ],
)
def test_a_bad_reply_is_a_clear_error(server, replies, message):
    server.replies = list(replies)
    with pytest.raises(TenonError, match=message):
        ask(server, api_key=KEY)
    assert [path for path, _, _ in server.requests] == ["/v1/chat/completions"] * len(replies)


@pytest.mark.parametrize("reply", [trickle, lambda handler: handler.server.ended.wait()])
def test_a_slow_server_is_left(server, reply):
    server.replies = [reply]
    with pytest.raises(TenonError, match=r"did not answer in 0\.2 seconds"):
        ask(server, timeout=0.2)


def test_a_refused_connection_is_a_clear_error():
    with socket.socket() as closed:  # bound, so that the port is no one else's, but not listening
        closed.bind(("127.0.0.1", 0))
        proposer = ChatProposer(f"http://127.0.0.1:{closed.getsockname()[1]}", "m")
        with pytest.raises(TenonError, match="cannot be reached: Connection refused"):
            briefed(proposer, "the task").propose({}, [])


def test_a_busy_server_and_a_repeat_get_another_try_and_no_key_is_looked_for(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    old = "kernel = abs\n"
    server.replies = [raw(429, "", Retry_After="0"), writes(old), writes(GOOD)]
    trials = [Trial({"source": old}, failure="wrong", detail="by far")]
    assert ask(server, trials, options={"temperature": 0.5}) == {"source": GOOD}
    _, key, request = server.requests[-1]
    assert (key, request["model"], request["temperature"]) == (None, "m", 0.5)
    assert "repeated an earlier rewrite. It is wrong: by far" in request["messages"][-1]["content"]


@pytest.mark.parametrize("status", [408, 409, 500, 501, 524, 529, 599])
def test_a_transient_error_is_retried(server, status):
    server.replies = [raw(status, "", Retry_After="0"), writes(GOOD)]
    assert ask(server) == {"source": GOOD}


def test_a_draft_in_a_cut_off_answer_is_not_taken(server):
    draft = "```python\nkernel = abs\n```\n" + "No, wait. " * 9999 + "\n```python\ndef kernel("
    whole = says(f"```python\n{GOOD}```", finish_reason="stop")
    server.replies = [says(draft, finish_reason="length"), whole]
    assert ask(server) == {"source": GOOD}
    *_, echo, reply = (message["content"] for message in server.requests[-1][2]["messages"])
    assert "was cut off" in reply and len(echo) < 9999


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"url": "127.0.0.1/v1"}, "must be like https"),
        ({"url": None}, "must be like https"),
        ({"url": "http://127.0.0.1:port"}, "not valid"),
        ({"url": "http://me:secret@127.0.0.1"}, "no user or password"),
        ({"api_key": "secret\n"}, "no spaces or line breaks"),
        ({"api_key_variable": "secret"}, "is not set"),
        ({"api_key": "secret", "api_key_variable": "HOME"}, "not both"),
        ({"model": ""}, "model"),
        ({"timeout": 0}, "timeout"),
        ({"options": {"stop": {1}}}, "JSON"),
    ],
)
def test_bad_settings_are_refused_and_not_repeated(server, change, message):
    with pytest.raises(TenonError, match=message) as raised:
        ChatProposer(**{"url": server.url, "model": "m"} | change)
    assert "secret" not in str(raised.value)


def test_the_model_hears_both_ends_of_a_long_error(server):
    server.replies = [writes(GOOD)]
    detail = "the cause\n" + "a frame\n" * 9999 + "the last line"
    ask(server, [Trial({"source": "x = 1\n"}, None, "hung", detail)])
    heard = json.dumps(server.requests[0][2]["messages"])
    assert "the cause" in heard and "the last line" in heard and len(heard) < 9999
