"""A client for an OpenAI-compatible chat endpoint. It uses no proxy, and follows no redirect."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import urllib3
from urllib3 import exceptions

from jax_tenon.api.errors import TenonError

_PATH = "/chat/completions"
_MAX_BYTES = 4 << 20
_RETRIED = frozenset({408, 409, 429, *range(500, 600)})  # as by OpenAI's own client
_PAUSES = (1.0, 4.0)  # in seconds, before each new try of a busy server
_MAX_PAUSE = 30.0
_MAX_QUOTE = 300


class Answer(NamedTuple):
    text: str
    is_cut_off: bool  # by the limit on tokens


class _Response(NamedTuple):
    status: int
    retry_after: str
    content: str


class Endpoint:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        # No message repeats the URL, which may hold a secret too.
        try:
            parts = urllib3.util.parse_url(
                url if isinstance(url, str) and re.fullmatch(r"[!-~]+", url) else ""
            )
        except exceptions.LocationParseError:
            raise TenonError("The endpoint's URL has a host or a port that is not valid.") from None
        if parts.scheme not in ("http", "https") or not parts.host:
            raise TenonError("The endpoint's URL must be like https://HOST/v1, in ASCII and with no spaces.")
        if parts.auth:
            raise TenonError("The endpoint's URL must hold no user or password. Pass api_key.")
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise TenonError("The API key must be a string of ASCII, with no spaces or line breaks.")
        path = (parts.path or "").rstrip("/").removesuffix(_PATH) + _PATH
        self.name = f"{parts.scheme}://{parts.netloc}{path}"
        self._url = f"{self.name}?{parts.query}" if parts.query else self.name
        self._key, self._timeout = key, timeout

    def reveals_key(self, text: str) -> bool:
        return self._key is not None and text.strip() == self._key

    def complete(self, request: Mapping[str, Any]) -> Answer:
        body = json.dumps(request).encode()
        response = self._post(body)
        # urllib3's own retries would read a failed response with no limit on its size or its time.
        for pause in _PAUSES:
            if response.status not in _RETRIED:
                break
            asked = response.retry_after
            time.sleep(min(float(asked), _MAX_PAUSE) if asked.isdecimal() else pause)
            response = self._post(body)
        if 300 <= response.status < 400:
            raise self._error(
                f"redirects (HTTP {response.status}), which is not followed. Name the final URL"
            )
        if response.status != 200:
            raise self._error(f"answered HTTP {response.status}", response.content)
        try:
            choice = json.loads(response.content)["choices"][0]
            text = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError, RecursionError):
            text = None
        if not isinstance(text, str):
            raise self._error("gave no chat completion", response.content)
        text = self._without_key(text.encode(errors="replace").decode())
        return Answer(text, is_cut_off=choice.get("finish_reason") == "length")

    def _post(self, body: bytes) -> _Response:
        """urllib3's timeout starts again with every byte, so the request runs in a thread with a deadline."""
        outcome = Future[_Response]()

        def run() -> None:
            try:
                outcome.set_result(self._request(body, time.monotonic() + self._timeout))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return outcome.result(self._timeout)
        except (exceptions.NewConnectionError, exceptions.SSLError, exceptions.LocationParseError) as error:
            raise self._error("cannot be reached", _reason(error)) from None
        except (TimeoutError, exceptions.TimeoutError):
            raise self._error(f"did not answer in {self._timeout:g} seconds") from None
        except exceptions.HTTPError as error:
            raise self._error("broke off, or does not speak HTTP", _reason(error)) from None

    def _request(self, body: bytes, deadline: float) -> _Response:
        headers = {"Content-Type": "application/json", "User-Agent": "jax-tenon"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        content = bytearray()
        with (
            urllib3.PoolManager(headers=headers, timeout=self._timeout, retries=False) as pool,
            pool.request("POST", self._url, body=body, redirect=False, preload_content=False) as response,
        ):
            while chunk := response.read1(_MAX_BYTES):
                content += chunk
                if len(content) > _MAX_BYTES:
                    raise self._error(f"sent more than {_MAX_BYTES >> 20} MB")
                if time.monotonic() > deadline:
                    raise TimeoutError
        return _Response(
            response.status, response.headers.get("Retry-After", ""), content.decode(errors="replace")
        )

    def _error(self, fault: str, said: str = "") -> TenonError:
        quote = "".join(filter(str.isprintable, " ".join(self._without_key(said).split())[:_MAX_QUOTE]))
        return TenonError(f"{self.name} {fault}" + (f": {quote}" if quote else "."))

    def _without_key(self, text: str) -> str:
        """Some servers repeat a key that they reject. One of a few letters is a placeholder."""
        if self._key is None or len(self._key) < 8:
            return text
        return text.replace(self._key, "[key]").replace(self._key.replace("/", "\\/"), "[key]")


def _reason(error: exceptions.HTTPError) -> str:
    """The message of the error that urllib3 wrapped."""
    cause = error.__cause__ or error.args[-1]
    return getattr(cause, "strerror", None) or str(cause)
