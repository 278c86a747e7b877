"""`probe diagnose` on servers of which only the answers can be seen, and on those that fail."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import toy_server


@pytest.fixture
def serve():
    """Starts a server in this process, and gives its address."""
    with contextlib.ExitStack() as stack:

        def start(*quirks, **options):
            start.engine = toy_server.Engine(quirks)
            server = stack.enter_context(toy_server.server(start.engine, **options))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def command(*quirks, port=None):
    flags = "".join(f" --quirk {quirk}" for quirk in quirks)
    return f"{sys.executable} {toy_server.__file__} --port {port or free_port()}{flags}"


def processes_with(text):
    def command_line(folder):
        with contextlib.suppress(OSError):
            return (folder / "cmdline").read_bytes().replace(b"\0", b" ")
        return b""

    return [folder.name for folder in Path("/proc").glob("[0-9]*") if text.encode() in command_line(folder)]


@pytest.mark.parametrize(
    ("quirks", "status", "cause", "said"),
    [
        ((), 0, None, "match as far as the answers show"),
        (("bf16",), 0, None, "would pass"),
        (("slight",), 3, None, "does not rule 16-bit rounding out"),
        (("all",), 1, "logprobs", "12 of 12 prompts are off"),
        (("long",), 1, "logprobs", 'the prompt "long" (976 tokens)'),
        (("hit",), 1, "logprobs", '"second of a shared prefix"'),
        (("nan",), 1, "not_a_number", "are NaN"),
        (("sampler",), 1, "sampler", "passes over its own best token"),
        (("template",), 1, "chat_template", r'it reads "<s><user> Why is'),
        (("no_bos",), 1, "tokenizer", "from position 0 on"),
        (("short_context", "bf16"), 0, None, "of up to 376 tokens"),
        (("plain", "bf16"), 0, None, "match as far as the answers show"),
        (("plain", "all"), 1, "logprobs", "are off by"),
        (("plain", "no_bos"), 1, "tokenizer", "and the golden run's"),
    ],
)
def test_two_servers(probe, serve, quirks, status, cause, said):
    ran = probe("diagnose", "--target", serve(*quirks), "--golden", serve() + "/v1/")
    assert (ran.status, ran.json["answers"]["cause"]) == (status, cause), ran.out + ran.err
    assert said in ran.json["summary"] and ran.out.startswith(ran.json["summary"])
    assert "next" in ran.out and ran.json["next_steps"]


def test_a_stated_quantisation_widens_the_limit_until_nothing_can_be_told(probe, serve):
    sides = ("--target", serve("slight"), "--golden", serve())
    assert probe("diagnose", *sides, "--precision", "int8").status == 0
    assert "a wholly wrong model could pass" in probe("diagnose", *sides, "--precision", "int4").out


@pytest.mark.parametrize(
    ("quirk", "said"),
    [
        ("no_logprobs", "gives no log-probabilities"),
        ("refuse", "refuses with status 400: the queue is full"),
        ("vocabulary", "serves another model"),
    ],
)
def test_a_server_that_cannot_be_judged_is_an_error(probe, serve, quirk, said):
    ran = probe("diagnose", "--target", serve(quirk), "--golden", serve())
    assert (ran.status, ran.json) == (2, None) and said in ran.err and "error: the target" in ran.err


@pytest.mark.parametrize(
    ("quirk", "said", "logged"),
    [
        ("crash", "did not start", "out of memory"),
        ("never_up", "is not up after", "started with"),
        ("hang", "has not answered in 2 seconds", "stuck in a collective"),
    ],
)
def test_a_command_that_fails_is_told_with_the_end_of_its_log(probe, serve, quirk, said, logged):
    port = free_port()
    ran = probe("diagnose", "--target", command(quirk, port=port), "--golden", serve(), "--timeout", 2)
    assert ran.status == 2 and said in ran.err and logged in ran.err.partition("ends with:")[2]
    assert processes_with(f"--port {port}") == []


def test_commands_run_one_at_a_time_and_the_golden_one_again_if_the_target_takes_less(probe):
    port = free_port()
    ran = probe("diagnose", "--target", command("short_context", port=port), "--golden", command(port=port))
    assert ran.status == 0 and "of up to 376 tokens" in ran.out and "asked again" in ran.err


def test_a_port_that_is_taken_is_not_talked_to(probe, serve):
    port = int(serve().rpartition(":")[2])
    ran = probe("diagnose", "--target", command(port=port))
    assert ran.status == 2 and "another program listens" in ran.err and serve.engine.served == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_earlier_verdict(tmp_path, serve, sent):
    port, report = free_port(), tmp_path / "report.json"
    report.write_text('{"verdict": "match", "summary": "of an earlier run"}')
    stubborn = f"(trap '' INT TERM; setsid sleep 9{port} &) ; {command('hang', port=port)}"
    words = [sys.executable, "-m", "precision_probe", "diagnose", "--target", stubborn, "--json", report]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        log = tmp_path / "probe-diagnosis" / "target.log"
        while not (log.exists() and "stuck" in log.read_text()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(sent)
        assert process.wait(60) == 128 + sent
    assert processes_with(f"--port {port}") == processes_with(f"sleep 9{port}") == []
    assert json.loads(report.read_text())["verdict"] == "error"


def test_a_key_is_used_and_never_printed_or_stored(probe, serve, tmp_path, monkeypatch):
    golden = serve(key="golden-hunter2")
    monkeypatch.setenv("PROBE_GOLDEN_KEY", "wrong-hunter2")
    refused = probe("diagnose", "--target", serve(), "--golden", golden)
    assert refused.status == 2 and "put its key in PROBE_GOLDEN_KEY" in refused.err
    monkeypatch.setenv("PROBE_GOLDEN_KEY", "golden-hunter2")
    ran = probe("diagnose", "--target", f"{command()} --api-key target-hunter2", "--golden", golden)
    stored = "".join(file.read_text() for file in tmp_path.rglob("*") if file.is_file())
    assert ran.status == 0 and "--api-key <hidden>" in ran.err and "'--api-key', '<hidden>'" in stored
    assert "hunter2" not in refused.err + ran.out + ran.err + stored


def test_no_redirect_and_no_proxy_is_followed(probe, serve, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        address = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, address)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "status 307" in probe("diagnose", "--target", serve(redirect=address), "--golden", serve()).err
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


def test_the_users_prompts_are_sent_and_redaction_keeps_them_out(probe, serve, tmp_path, visit):
    records = [{"prompt": "my secret " * 80}, {"prompt": "x" * 2000}, {"prompt": "short"}]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    sides = ("--target", serve("long"), "--golden", serve(), "--prompts", "log.jsonl")
    ran = probe("diagnose", *sides, "--html", "shown.html")
    assert '"record 1" (801 tokens)' in ran.json["summary"] and '"record 2" was left out' in ran.out
    page = visit("shown.html")
    page.locator("#texts [role=button]").first.click()
    assert "record 1" in page.inner_text("#texts h3") and "golden run" in page.inner_text(".choice")
    assert "probe diagnose --target" in page.inner_text("#stages")
    redacted = probe("diagnose", *sides, "--redact")
    assert "target takes" not in redacted.out and all(not it["positions"] for it in redacted.json["answers"]["prompts"])
    assert redacted.json["diagnosis"]["folder"] == "probe-diagnosis-2"
    assert os.stat(tmp_path / "probe-diagnosis-2").st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("npu", "no such dump or program"),
        ("npu:8000", "begins with http://"),
        ("http://me:hunter2@npu:8000", "may not hold a user"),
        ("probe run --dump-path x -- vllm serve M", "without `probe run`"),
        ("python 'x.py", "not closed"),
        ("true", "nothing of the target was recorded"),
    ],
)
def test_a_side_that_is_none_is_refused(probe, target, said):
    ran = probe("diagnose", "--target", target)
    assert ran.status == 2 and said in ran.err and "hunter2" not in ran.err
