"""How requests reach an endpoint: proxies, certificates, redirects and logins, all on loopback."""

import asyncio
import base64
import gc
import os
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from yarl import URL

from cope_data import InputError
from cope_envs.policies import connections
from cope_envs.policies.endpoint import Endpoint
from cope_envs.policies.proxies import proxy_for
from cope_envs.rollout.context import RequestContext, request_context
from cope_envs.rollout.failures import BreakdownError
from cope_envs.settings import RequestSettings
from tests.envs.servers import chat_server, says

KEY = "not-a-real-key-0123"


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    connections._certificates.cache_clear()
    yield
    connections._certificates.cache_clear()


def ask(url):
    async def once():
        request_context.set(RequestContext(RequestSettings(timeout=60, retries=0)))
        return await endpoint.post({})

    with closing(Endpoint("m", url)) as endpoint:
        return endpoint.wait_for(once())


def hello(_):
    return says("hello")


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Its file, and a server's context."""
    path = tmp_path_factory.mktemp("tls") / "self-signed.pem"
    flags = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *flags.split(), "-subj", "/CN=test", "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return str(path), context


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("a.test", "http://a.test https://b.A.test:8", "http://ba.test http://a.test.b"),
        ("x, .A.test", "http://b.a.test", "http://a.test"),
        ("*.a.test", "http://b.a.test", "http://a.test"),
        ("a.test:8", "http://a.test:8", "http://a.test"),
        ("https://a.test", "https://a.test", "http://a.test"),
        ("192.0.2.0/25,192.0.2.200", "http://192.0.2.7:8 http://192.0.2.200", "http://192.0.2.201"),
        ("::1,[::2]:8", "http://[::1]:8 http://[::2]:8", "http://[::2]"),
        ("x,*", "http://a.test http://[::1]", ""),
        (",", "", "http://a.test http://a.test. http://localhost"),
    ],
)
def test_no_proxy_takes_domains_ports_and_networks(no_proxy, exempt, proxied, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    expected = dict.fromkeys(exempt.split()) | dict.fromkeys(proxied.split(), URL("http://127.0.0.1:1"))
    assert {url: proxy_for(URL(url)) for url in expected} == expected


def test_each_hop_takes_the_proxy_of_its_own_address(monkeypatch):
    with (
        chat_server(hello) as proxy,
        chat_server(hello) as far,
        chat_server(lambda _: (307, b"", {"location": f"{far.url}/chat/completions"})) as near,
    ):
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@{urlsplit(proxy.url).netloc}")
        monkeypatch.setenv("all_proxy", near.url)
        monkeypatch.setenv("no_proxy", urlsplit(near.url).netloc)
        assert b"hello" in ask(near.url)
    assert (near.paths, proxy.paths) == ({"/v1/chat/completions"}, {f"{far.url}/chat/completions"})
    assert (near.proxy_logins, proxy.proxy_logins) == ({None}, {basic("me:p@ss")})
    assert (near.keys, proxy.keys, far.requests) == ({f"Bearer {KEY}"}, {None}, [])


def test_a_proxy_that_refuses_a_tunnel_is_quoted_without_its_password(monkeypatch):
    with chat_server(hello) as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:hunter2@{urlsplit(proxy.url).netloc}")
        with pytest.raises(BreakdownError, match="CONNECT") as caught:
            ask(proxy.url.replace("http", "https") + "?code=hunter3")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(("name", "password"), [("HTTP_PROXY", "hunter\uff1f"), ("ALL_PROXY", "hunter[2")])
def test_a_proxy_that_is_no_address_is_named_and_not_quoted(name, password, monkeypatch):
    monkeypatch.setenv(name, f"http://me:{password}@127.0.0.1:1")
    with chat_server(hello) as server, pytest.raises(InputError, match=name) as caught:
        ask(server.url)
    assert "hunter" not in str(caught.value) and not server.requests


def test_a_socks_proxy_is_used_or_its_package_is_named(monkeypatch):
    def play_proxy_and_server():
        with listener.accept()[0] as client:
            for answer in b"\5\0", b"\5\0\0\1" + bytes(6), b"HTTP/1.1 200 OK\r\n\r\nhello":
                heard.append(client.recv(4096))
                client.sendall(answer)
            client.shutdown(socket.SHUT_WR)
            while client.recv(4096):
                pass

    heard = []
    with socket.create_server(("127.0.0.1", 0)) as listener, chat_server(hello) as server:
        threading.Thread(target=play_proxy_and_server, daemon=True).start()
        monkeypatch.setenv("all_proxy", f"socks5h://127.0.0.1:{listener.getsockname()[1]}")
        assert ask(server.url.replace("127.0.0.1", "localhost")) == b"hello"
        assert b"localhost" in heard[1] and heard[2].startswith(b"POST /v1/chat/completions ")
        monkeypatch.setitem(sys.modules, "aiohttp_socks", None)
        with pytest.raises(InputError, match="pip install aiohttp-socks"):
            ask(server.url)
    assert not server.requests


def test_a_certificate_must_be_trusted_after_a_redirect_too(certificate, monkeypatch):
    with (
        chat_server(hello, tls=certificate[1]) as secure,
        chat_server(lambda _: (308, b"", {"location": f"{secure.url}/chat/completions"})) as plain,
    ):
        for server in secure, plain:
            with pytest.raises(BreakdownError, match="certificate verify failed"):
                ask(server.url)
        connections._certificates.cache_clear()
        monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
        assert b"hello" in ask(plain.url) and secure.keys == {None}  # another port
        assert b"hello" in ask(secure.url)
    assert len(secure.requests) == 2 and secure.keys == {None, f"Bearer {KEY}"}


@pytest.mark.parametrize(
    ("ours", "given", "denied"),
    [
        ("http://a.test", "http://A.test:80/x https://a.test", "https://a.test:8443 https://b.a.test"),
        ("http://a.test:8000", "http://a.test:8000/x", "http://a.test https://a.test https://a.test:8000"),
        ("https://a.test", "https://a.test:443/x", "http://a.test http://a.test:443 https://b.test"),
    ],
)
def test_the_key_follows_a_redirect_only_to_the_same_server(ours, given, denied):
    expected = dict.fromkeys(given.split(), True) | dict.fromkeys(denied.split(), False)
    assert {url: connections._is_same_server(URL(ours), URL(url)) for url in expected} == expected


def test_a_login_in_the_address_takes_the_place_of_the_key():
    with chat_server(hello) as server:
        ask(server.url.replace("//", "//me:p%C3%A4ss@"))
    assert server.keys == {basic("me:päss")}


def test_a_user_name_with_a_colon_is_refused():
    with pytest.raises(InputError, match="has a colon"):
        Endpoint("m", "http://me%3Ayou:pass@127.0.0.1/v1")


def test_an_answer_that_is_cut_short_is_a_lost_connection():
    with (
        chat_server(lambda _: (200, iter([b"{}"]), {"content-length": "9"})) as server,
        pytest.raises(BreakdownError, match="Cannot connect"),
    ):
        ask(server.url)


def test_no_pool_limits_the_requests_in_flight():
    def answer(_):
        everyone.wait(60)
        return says("hello")

    async def together():
        return await asyncio.gather(*(endpoint.post({}) for _ in range(everyone.parties)))

    everyone = threading.Barrier(101)
    with chat_server(answer) as server, closing(Endpoint("m", server.url)) as endpoint:
        assert len(endpoint.wait_for(together())) == len(server.requests) == 101


def test_threads_that_make_their_first_requests_at_once_share_a_loop(monkeypatch):
    def once_both_ask():
        both.wait(60)
        return new_loop()

    async def own_loop():
        return asyncio.get_running_loop()

    both, new_loop = threading.Barrier(2), asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", once_both_ask)
    monkeypatch.setattr("cope_envs.policies.endpoint._loops", {})
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: Endpoint("m", "http://127.0.0.1/v1").wait_for(own_loop()), "ab")
    assert first is second


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_endpoint_that_is_dropped_unclosed_logs_no_error(caplog):
    with chat_server(hello) as server:
        endpoint = Endpoint("m", server.url)
        endpoint.wait_for(endpoint.post({}))
        del endpoint
        gc.collect()
    assert not caplog.text


def test_the_benchmark_runs(env_settings):
    flags = (
        f"--delay 0.01 --in-flight 2 --waves 1 --steps 2 --data-dir {env_settings('alfworld')['data_dir']}"
    )
    command = [sys.executable, "-m", "scripts.bench_endpoint", *flags.split()]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert printed.stdout.startswith("4 steps in") and not printed.stderr
