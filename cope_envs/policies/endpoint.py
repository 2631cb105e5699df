"""HTTP to an OpenAI-compatible server: its address and key, retries, and what each status means."""

import asyncio
import os
import random
import re
import time
from asyncio import sleep
from collections.abc import Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from yarl import URL

from cope_data._util.errors import InputError
from cope_data._util.progress import log
from cope_data._util.secrets import without_secrets
from cope_envs.policies.completions import error_message
from cope_envs.policies.connections import Connections, HttpResponse
from cope_envs.rollout.context import RequestContext, request_context
from cope_envs.rollout.failures import BreakdownError, RefusedError

T = TypeVar("T")

_OPENAI = "https://api.openai.com/v1"
_CHAT = "/chat/completions"
_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_LONGEST_PAUSE = 300.0
_REFUSALS = (400, 413, 422)
_SETUP_MISTAKES = (401, 403, 404)
_TRANSIENT = (408, 409, 429)

_loops: dict[int, asyncio.AbstractEventLoop] = {}


class Endpoint:
    """A model behind a server, in the role of the agent or of a customer."""

    def __init__(
        self, model: str, url: str | None, *, role: str = "agent", key_variable: str = "OPENAI_API_KEY"
    ) -> None:
        self.model, self.role, self._key_variable = model, role, key_variable
        self._key = os.environ.get(key_variable, "").strip()
        # Not for an empty URL: an unset shell variable must not send the key and the bill to OpenAI.
        self._url = ((os.environ.get("OPENAI_BASE_URL") or _OPENAI) if url is None else str(url)).strip()
        if not _is_address(self._url):
            raise InputError(f"Expected an address such as http://localhost:8000/v1, got '{self}'.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} has a curly quote, a line break or the like in it.")
        parts = urlsplit(self._url)
        self.is_openai = parts.hostname == urlsplit(_OPENAI).hostname
        if self.is_openai and not self._key:
            raise InputError(f"Set {key_variable} to use {model}, or give your own server's URL.")
        path = parts.path.rstrip("/").removesuffix(_CHAT) + _CHAT
        headers = {"content-type": "application/json"}
        headers |= {
            name: os.environ[source] for name, source in _ACCOUNT_HEADERS.items() if os.getenv(source)
        }
        self._connections = Connections(URL(parts._replace(path=path).geturl()), self._key or "none", headers)
        self.accepted_fields: set[str] = set()
        """Fields that the server is known to take, so that no refusal is put down to them."""
        self._own_context = RequestContext()
        self._warned: set[str] = set()
        self._waiting: Future[None] | None = None

    def __str__(self) -> str:
        return str(without_secrets(self._url.partition("?")[0]))

    @property
    def context(self) -> RequestContext:
        return request_context.get(self._own_context)

    async def post(self, body: Mapping[str, Any]) -> bytes:
        """The body of a successful answer.

        Raises InputError for a wrong key, model or address, which no later episode would get past;
        RefusedError for 400, 413 and 422; and otherwise BreakdownError.
        """
        response = await self._with_retries(msgspec.json.encode(body))
        if 200 <= response.status < 300:
            return response.body
        said = (
            f"{self} answered {response.status} for {self.model}: {self.quote(error_message(response.body))}"
        )
        if response.status in _SETUP_MISTAKES:
            raise InputError(
                f"{said}\nCheck the model's name, the URL (most end in /v1) and {self._key_variable}."
            )
        if response.status in _REFUSALS:
            raise RefusedError(said, response.body[:10_000].decode(errors="replace"))
        raise BreakdownError(said)

    def quote(self, words: str) -> str:
        """A server's words on one short line, without the key."""
        if key := re.escape(self._key):
            # A placeholder such as "x" is also a part of ordinary words.
            words = re.sub(key if len(self._key) >= 8 else rf"(?<!\w){key}(?!\w)", "[hidden]", words)
        line = " ".join(without_secrets(words[:1000]).split())
        return "".join(filter(str.isprintable, line))[:400]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    async def disconnect(self) -> None:
        await self._connections.close()

    def wait_for(self, request: Coroutine[Any, Any, T]) -> T:
        """For synchronous callers, such as an env. One thread may wait at a time, and another `close`."""
        self._waiting = waiting = Future[None]()  # first: the request may leave before this thread goes on
        awaited = asyncio.run_coroutine_threadsafe(request, _background_loop())
        waiting.add_done_callback(lambda _: awaited.cancel())
        try:
            return awaited.result()
        except CancelledError:
            raise BreakdownError(f"The connection to {self} was closed.") from None
        finally:
            awaited.cancel()

    def close(self) -> None:
        """End any `wait_for`, and the connections that it made."""
        if self._waiting is not None:
            self._waiting.cancel()
            asyncio.run_coroutine_threadsafe(self.disconnect(), _background_loop()).result()

    async def _with_retries(self, content: bytes) -> HttpResponse:
        for attempt in count():
            last = attempt >= self.context.settings.retries
            try:
                response = await self._send(content)
            except BreakdownError:
                if last:
                    raise
                response = None
            if (pause := _pause(attempt, response)) is None or last:
                break
            if response and response.status == 429:
                self.warn_once(f"{self} is limiting the rate of requests (429). Waiting and retrying.")
            await sleep(pause)
        assert response is not None
        return response

    async def _send(self, content: bytes) -> HttpResponse:
        timeout = self.context.settings.timeout
        try:
            async with asyncio.timeout(timeout):
                return await self._connections.post(content)
        except TimeoutError:
            raise BreakdownError(f"{self} did not answer within {timeout:g} s.") from None
        except ConnectionError as error:
            cause = self.quote(str(error))
            raise BreakdownError(f"Cannot connect to {self} ({cause}). Is the server running?") from None


def _pause(attempt: int, response: HttpResponse | None) -> float | None:
    """Seconds until the next try, or None if trying again is of no use."""
    if response and response.status < 500 and response.status not in _TRANSIENT:
        return None
    asked = _retry_after(response.headers) if response else 0.0
    if asked > _LONGEST_PAUSE:
        return None
    backoff = 2.0 ** min(attempt, 6) * random.uniform(1, 1.25)
    if response and response.status == 429:
        # Its hint may be milliseconds, which takes no account of the other episodes in flight.
        return max(asked, backoff)
    return asked or min(backoff / 4, 8.0)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait, or 0."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        URL(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _background_loop() -> asyncio.AbstractEventLoop:
    """One for each process, since a fork inherits no thread."""
    if (process := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        # A request's errors reach its caller. What comes here is that an env was dropped unclosed.
        loop.set_exception_handler(lambda _, context: log.debug(context["message"]))
        if _loops.setdefault(process, loop) is loop:
            Thread(target=loop.run_forever, daemon=True).start()
        else:  # another thread was quicker, and a connection serves only the loop that made it
            loop.close()
    return _loops[process]
