"""The `openai:` policy against a faulty server on loopback."""

import asyncio
import gzip
import json
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from functools import partial

import pytest

from cope_data import CopeError, InputError, Store
from cope_envs import collect, evaluate
from cope_envs.policies import endpoint as endpoint_module
from cope_envs.policies.endpoint import Endpoint
from cope_envs.rollout.failures import BreakdownError
from cope_envs.settings import PlaySettings
from tests.envs import servers
from tests.envs.servers import chat_server, drips, fails, says

KEY = "not-a-real-key-0123"


@pytest.fixture(autouse=True)
def _no_real_host(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


in_turn = partial(servers.in_turn, then="refuse")


def play(server, out, **settings):
    collect("helpdesk", "openai:m", out, **{"base_url": server.url, "tasks": 1} | settings)
    return list(Store(out))


def test_a_request_has_the_history_and_the_sampling(tmp_path):
    with chat_server(in_turn(says("Action: lookup 1", reasoning="hm"))) as server:
        (episode,) = play(server, tmp_path, max_new_tokens=9, extra_body='{"top_p": 0.5, "seed": null}')
    assert [turn.action for turn in episode.turns] == ["lookup 1", "refuse"]
    assert episode.messages[2]["reasoning_content"] == "hm"
    history = [{"role": m["role"], "content": m["content"]} for m in episode.messages[:4]]
    sampling = {"max_tokens": 9, "temperature": 1.0, "top_p": 0.5}
    assert server.requests[1] == {"model": "m", "messages": history, **sampling}


def test_seeds_differ_between_repeats_and_agree_between_runs(tmp_path):
    with chat_server(in_turn()) as server:
        for name in "ab":
            play(server, tmp_path / name, group=2, concurrency=1)
    first, second, *again = (request["seed"] for request in server.requests)
    assert first != second and again == [first, second]


@pytest.fixture
def pauses(monkeypatch):
    """The seconds waited between tries, which pass at once."""

    async def sleep(seconds):
        waited.append(seconds)

    waited = []
    monkeypatch.setattr(endpoint_module, "sleep", sleep)
    return waited


def test_it_backs_off_and_gets_through(tmp_path, pauses):
    with chat_server(in_turn(fails(429), fails(500), fails(503), None)) as server:
        (episode,) = play(server, tmp_path)
    assert (episode.status, len(episode.turns), len(server.requests)) == ("finished", 1, 5)
    assert len(pauses) == 4


@pytest.mark.parametrize("headers", [{}, {"retry-after-ms": "20"}, {"retry-after": "soon"}])
def test_retries_outlast_a_quota_of_two_minutes(headers, tmp_path, pauses):
    with chat_server(lambda _: (429, {}, headers) if sum(pauses) < 120 else says("refuse")) as server:
        assert play(server, tmp_path)[0].status == "finished"


def test_retry_after_is_honoured_in_each_form_unless_it_is_hours(tmp_path, pauses):
    hints = [
        {"retry-after": "90"},
        {"retry-after-ms": "80000"},
        {"retry-after": formatdate(time.time() + 200)},
    ]
    replies = [(429, {}, headers) for headers in [*hints, {"retry-after": "7200"}]]
    with chat_server(in_turn(*replies)) as server, pytest.raises(CopeError, match="answered 429"):
        play(server, tmp_path)
    assert pauses == [90, 80, pytest.approx(190, abs=10)]


def raw(message):
    return 200, b'{"choices": [{"message": %b}]}' % message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: fails(500, f"bad key {KEY}"), "answered 500"),
        (lambda: fails(400, "maximum context length"), "first request was refused"),
        (lambda: None, "Cannot connect"),
        (lambda: (307, b"", {"location": "/v1/chat/completions" + "?" * 70_000}), "Cannot connect"),
        (lambda: (200, b"<html>\xff"), "<html>"),
        (lambda: (200, {"choices": []}), "no chat completion"),
        (lambda: (200, {"choices": None}), "no chat completion"),
        (lambda: (200, {"choices": [None]}), "no chat completion"),
        (lambda: (200, {"error": {"message": f"\ud800 {KEY} overloaded", "code": 400}}), "overloaded"),
        (lambda: says("refuse", "abort"), "finish_reason is abort"),
        (lambda: says("refuse", "error"), "finish_reason is error"),
        (lambda: says(7), "no chat completion"),
        (lambda: says(tool_calls=[None]), "no chat completion"),
        (lambda: (200, b"[" * 100_000), "nested too deeply"),
        (lambda: (200, b"junk", {"content-encoding": "gzip"}), "decompressed"),
        (lambda: (200, gzip.compress(b" " * 9_000_000, 1), {"content-encoding": "gzip"}), "over 8 MiB"),
        (lambda: (200, iter(lambda: b" " * 65_536, None)), "over 8 MiB"),
    ],
)
def test_a_fault_costs_one_episode_which_is_tried_again(fault, words, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    settings = {"tasks": 2, "concurrency": 1, "retries": 0}
    with chat_server(lambda _: fault() if len(server.requests) == 1 else says("refuse")) as server:
        failed, sound = play(server, tmp_path, **settings)
        assert (failed.status, failed.success, sound.status) == ("error", None, "finished")
        assert words in failed.error and KEY not in failed.error + caplog.text
        assert [episode.status for episode in play(server, tmp_path, **settings)] == ["finished"] * 2
    assert (len(server.requests), server.keys) == (3, {f"Bearer {KEY}"})


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_wrong_key_or_model_stops_the_run_at_once(status, tmp_path):
    with chat_server(lambda _: fails(status)) as server, pytest.raises(InputError, match="OPENAI_API_KEY"):
        play(server, tmp_path, tasks=50, concurrency=1)
    assert len(server.requests) == 1


@pytest.mark.parametrize("stall", [lambda: time.sleep(2), drips], ids=["silent", "dripping"])
def test_the_timeout_bounds_a_whole_request(stall, tmp_path):
    with chat_server(lambda _: stall()) as server, pytest.raises(CopeError, match=r"within 0\.2 s"):
        play(server, tmp_path, timeout=0.2, retries=0)


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (raw(b'{"content": "look \xe2\x82"}'), "look \ufffd"),
        (raw(b'{"content": "look \\ud83d"}'), "look ?"),
        (raw(b'{"content": "look", "logprob": NaN, "role": null}'), "look"),
        (says([{"type": "image_url"}, None, "lo", {"type": "text", "text": "ok"}]), "look"),
        (says([{"type": "thinking", "thinking": [{"text": "done"}]}, {"text": "look"}]), "look"),
        (says([{"type": "reasoning_text", "text": "done"}]), ""),
        (says(refusal="No."), "No."),
        (says(tool_calls=[{"function": {}}]), '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
    ],
)
def test_an_odd_reply_is_played_and_stored(reply, action, tmp_path):
    with chat_server(in_turn(reply)) as server:
        (episode,) = play(server, tmp_path)
    assert [turn.action for turn in episode.turns] == [action, "refuse"]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (fails(400, "This model's maximum context length is 8 tokens."), "maximum context length"),
        (fails(400, "Input plus max_tokens will not fit"), "will not fit"),
        ((413, b"<h1>Too much\x1b[2J</h1>"), "<h1>Too much[2J</h1>"),
        ((422, {"detail": [{"msg": "No", "input": {"temperature": 1.0}}]}), '"msg": "No"'),
        ((400, b"junk", {"content-encoding": "gzip"}), "answered 400"),
    ],
)
def test_a_refusal_after_a_turn_is_a_failure_for_good(refusal, words, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "x")  # a placeholder, which is also in "context"
    with chat_server(in_turn("lookup 1", refusal)) as server:
        first, again = (
            evaluate("helpdesk", "openai:m", base_url=server.url, tasks=1, out=tmp_path) for _ in range(2)
        )
    (episode,) = Store(tmp_path)
    assert (episode.status, episode.success, len(server.requests)) == ("truncated", False, 2)
    assert first.to_dict() == again.to_dict()
    assert (again.refused, again.errors, again.refusals) == (1, 0, {episode.error: 1})
    assert words in again.summary() and again.frames()["refusals"].rows() == [(episode.error, 1)]
    assert "context ran out in 1 of 1" in caplog.text


def test_a_5xx_is_an_error_whatever_it_says_and_the_rate_is_given_both_ways():
    def answer(body):
        if len(body["messages"]) == 2:
            return says("lookup 1")
        return fails(500, "maximum context length") if len(server.requests) <= 6 else says("refuse")

    with chat_server(answer) as server:
        result = evaluate("helpdesk", "openai:m", base_url=server.url, tasks=10, concurrency=1, retries=0)
    figures, wins = result.to_dict(), result.overall.successes
    assert (figures["errors"], figures["refused"]) == (3, 0) and wins > 0
    assert (figures["success_rate"], figures["success_rate_with_errors"]) == (wins / 7, wins / 10)
    assert result.frames()["success_by_kind"].row(-1)[-2:] == (3, wins / 10)


@pytest.mark.parametrize(
    ("ending", "path"),
    [
        ("", "/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        (f"/v1?key={KEY}", f"/v1/chat/completions?key={KEY}"),
    ],
)
def test_an_address_is_read_however_it_ends(ending, path):
    with chat_server(lambda _: fails(404)) as server, pytest.raises(InputError, match="404") as caught:
        evaluate("helpdesk", "openai:m", tasks=1, base_url=server.url.removesuffix("/v1") + ending)
    assert server.paths == {path} and KEY not in str(caught.value)


@pytest.mark.parametrize("key", [f"“{KEY}”", f"{KEY}\nmore"])
def test_a_key_that_cannot_be_sent_is_named_but_not_shown(key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(InputError, match="OPENAI_API_KEY has") as caught:
        Endpoint("m", "http://127.0.0.1/v1")
    assert KEY not in str(caught.value)


def test_empty_and_cut_off_replies_are_invalid_steps(tmp_path, caplog):
    replies = says(None), says("<think>Let me", "length"), says(None, "length", reasoning_content="So")
    with chat_server(in_turn(*replies)) as server:
        (episode,) = play(server, tmp_path)
    assert [(turn.action, turn.valid) for turn in episode.turns] == [("", False)] * 3 + [("refuse", True)]
    assert caplog.text.count("cut off") == 1


def test_a_call_that_was_cut_off_is_kept_but_sent_back_as_json(tmp_path):
    calls = [
        {"function": {"name": "f", "arguments": '{"a": 0.3}'}},
        {"function": {"name": "g", "arguments": '{"b'}},
    ]
    with chat_server(in_turn(says(None, "length", tool_calls=calls))) as server:
        (episode,) = play(server, tmp_path)
    kept, sent = (history[2]["tool_calls"] for history in (episode.messages, server.requests[1]["messages"]))
    assert [call["function"] for call in kept] == [call["function"] for call in calls]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [{"a": 0.3}, {"malformed": '{"b'}]
    assert len({call["id"] for call in sent}) == 2


@pytest.mark.parametrize("is_caller_slow", [False, True])
def test_closing_ends_the_wait_for_a_silent_server(is_caller_slow, monkeypatch):
    def answer(_):
        endpoint.close()
        closed.set()
        waited.append(gave_up.wait(20))

    def submit_and_stall(*arguments, submit=asyncio.run_coroutine_threadsafe):
        future = submit(*arguments)
        if is_caller_slow and threading.current_thread() is caller:
            closed.wait(20)
        return future

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", submit_and_stall)
    caller, closed, gave_up, waited = threading.current_thread(), threading.Event(), threading.Event(), []
    with chat_server(answer) as server:
        endpoint = Endpoint("m", server.url)
        with pytest.raises(BreakdownError, match="was closed"):
            endpoint.wait_for(endpoint.post({}))
        assert not waited
        gave_up.set()


def test_an_empty_cluster_address_is_refused():
    with pytest.raises(InputError, match="--ray is empty"):
        PlaySettings(ray="")


def test_no_episode_waits_for_the_slowest(tmp_path):
    def answer(body):
        if body is server.requests[0]:
            waited.append(last_asked.wait(30))
        elif len(server.requests) == 20:
            last_asked.set()
        return says("refuse")

    last_asked, waited = threading.Event(), []
    with chat_server(answer) as server:
        play(server, tmp_path, tasks=20, concurrency=2)
    assert waited == [True]


def test_a_run_keeps_others_out_and_after_a_kill_at_episode_5_of_12_resumes_to_12(tmp_path):
    def answer(_):
        if len(server.requests) == 6:
            killed.wait(120)
        return says("refuse")

    killed = threading.Event()
    with chat_server(answer) as server:
        program = (
            "import cope_envs.evaluation.resuming as resuming; resuming._SECONDS_BETWEEN_SAVES = 0;"
            "from cope_cli.main import main; main()"
        )
        flags = f"--policy openai:m --base-url {server.url} --tasks 6 --group 2 --concurrency 1"
        command = [sys.executable, "-c", program, "collect", "helpdesk", *flags.split(), "--out", tmp_path]
        with subprocess.Popen(command) as first:
            try:
                while len(Store(tmp_path)) < 5 and first.poll() is None:
                    time.sleep(0.1)
                with pytest.raises(InputError, match="Another process is writing"):
                    play(server, tmp_path, tasks=6, group=2)
            finally:
                first.kill()
        killed.set()
        assert len(Store(tmp_path)) == 5
        episodes = play(server, tmp_path, tasks=6, group=2)
    assert len({(episode.task_id, episode.repeat) for episode in episodes}) == len(episodes) == 12
    assert len(server.requests) == 13


@pytest.mark.parametrize(
    ("policy", "settings", "words"),
    [
        ("openai:m", {}, "Set OPENAI_API_KEY"),
        ("openai:m", {"base_url": "localhost:8000"}, "Expected an address"),
        ("openai:m", {"extra_body": "{top_p: 1}"}, "not JSON"),
        ("openai:m", {"base_url": ""}, "Expected an address"),
        ("openai:m", {"base_url": "http://127.0.0.1:8000v1"}, "Expected an address"),
        ("openai:m", {"base_url": "http://127.0.0.1:80000/v1"}, "Expected an address"),
        ("openai:m", {"base_url": "http://[::1/v1"}, "Expected an address"),
        ("openai:", {}, "no policy"),
        ("expert", {"base_url": "http://127.0.0.1:1"}, "for openai:MODEL"),
    ],
)
def test_mistakes_are_named_before_anything_is_asked(policy, settings, words):
    with pytest.raises(CopeError, match=words):
        evaluate("helpdesk", policy, **settings)


def test_the_page_leads_to_refused_episodes_and_keeps_their_text_as_text(tmp_path):
    page = tmp_path / "eval.html"
    with chat_server(in_turn("<b>lookup</b>", fails(413, "<script>big</script>"), fails(500))) as server:
        settings = {"base_url": server.url, "tasks": 4, "concurrency": 1, "retries": 0}
        assert evaluate("helpdesk", "openai:m", html=page, **settings).store is None
        with pytest.raises(InputError, match="outside"):
            evaluate("helpdesk", "openai:m", html=tmp_path / "in" / "x.html", out=tmp_path / "in", **settings)
    text = page.read_text()
    assert "<script>" not in text and "<b>lookup" not in text
    refused = text.rpartition("Episodes that ended when")[2]
    assert "&lt;b&gt;lookup" in refused and "Failures: 1 of 1 episode" in refused
    assert "Errors: 1 of 1 episode" in text and list(tmp_path.iterdir()) == [page]
