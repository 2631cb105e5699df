"""The connections to one address: its proxy, certificates and redirects, and an answer of bounded size."""

import re
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import aiohttp
from aiohttp.http_exceptions import ContentEncodingError
from yarl import URL

from cope_data._util.errors import InputError
from cope_envs.policies.proxies import proxy_for

_MAX_BYTES = 8 << 20
_MAX_HEADER_BYTES = 64 << 10
_MAX_REDIRECTS = 20
_IDLE_SECONDS = 5  # after which uvicorn, and so vLLM, closes its end


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Connections:
    """One for each request in flight, kept for later ones. Use them on one event loop until `close`."""

    def __init__(self, url: URL, key: str, headers: Mapping[str, str]) -> None:
        self._url, self._headers = url.with_user(None), headers
        login = (url.user or "", url.password or "")
        if ":" in login[0]:
            raise InputError("The user name in the server's address has a colon, which HTTP cannot send.")
        self._authorization = aiohttp.encode_basic_auth(*login) if any(login) else f"Bearer {key}"
        self._session: aiohttp.ClientSession | None = None

    async def post(self, content: bytes) -> HttpResponse:
        """Raises ConnectionError, whatever kept the answer from coming."""
        try:
            self._session = self._session or self._open()
            async with self._session.post(self._url, data=content, max_redirects=_MAX_REDIRECTS) as answer:
                return HttpResponse(answer.status, answer.headers, await _read(answer))
        except InputError:
            raise
        except Exception as error:  # not only aiohttp's own: a redirect's address reaches the socket layer
            raise ConnectionError(_cause(error)) from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        self._proxy = proxy_for(self._url)
        return aiohttp.ClientSession(
            connector=_connector(self._proxy),
            headers=self._headers,
            middlewares=[self._route],
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),  # a load balancer's would send every episode to one replica
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def _route(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """A redirect gets its own proxy and certificates, and the key only if it stays with the server."""
        ours, url = self._url, request.url
        if _is_same_server(ours, url):
            request.headers["authorization"] = self._authorization
        proxy = self._proxy if url == ours else proxy_for(url)
        if proxy and not _is_socks(proxy):
            request.proxy = proxy
        if "https" in (url.scheme, proxy and proxy.scheme):  # loading them takes over 0.1 s
            request._ssl = _certificates()  # `ssl` has no setter
        return await send(request)


def _is_same_server(ours: URL, url: URL) -> bool:
    """A move to TLS counts only between the usual ports. Any other port may be another user's."""
    old, new = (ours.scheme, ours.port), (url.scheme, url.port)
    return url.host == ours.host and (old == new or (old, new) == (("http", 80), ("https", 443)))


def _connector(proxy: URL | None) -> aiohttp.TCPConnector:
    options: dict[str, Any] = {"limit": 0, "keepalive_timeout": _IDLE_SECONDS}
    if not (proxy and _is_socks(proxy)):
        return aiohttp.TCPConnector(**options)
    try:
        from aiohttp_socks import ProxyConnector
    except ImportError:
        raise InputError("The environment names a SOCKS proxy. Run: pip install aiohttp-socks") from None
    # It leaves names to the proxy anyway, which is what the `h` asks for.
    return ProxyConnector.from_url(str(proxy.with_scheme(proxy.scheme.removesuffix("h"))), **options)


def _is_socks(proxy: URL) -> bool:
    return proxy.scheme.startswith("socks")


@cache
def _certificates() -> ssl.SSLContext:
    """`SSL_CERT_FILE` or `SSL_CERT_DIR`, or else the system's store, which aiohttp misses on macOS."""
    import httpx2

    return httpx2.create_ssl_context()


async def _read(answer: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    try:
        async for chunk in answer.content.iter_any():
            body += chunk
            if len(body) > _MAX_BYTES:
                return b"a body of over %d MiB" % (_MAX_BYTES >> 20)
    except aiohttp.ClientPayloadError as error:
        if not isinstance(error.__cause__, ContentEncodingError):  # then the status still says what happened
            raise
    return bytes(body)


def _cause(error: Exception) -> str:
    """Without the query of any address that it quotes, which may hold a key."""
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    words = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    return re.sub(r"\?\S+", "", words) or type(error).__name__
