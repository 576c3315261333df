"""Talks to an OpenAI-compatible chat endpoint. It connects to that host alone, and follows no redirect."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from jax_tenon.api.errors import TenonError

_PATH = "/chat/completions"
_MAX_BYTES = 4 << 20
_RETRIED = frozenset({408, 409, 429, *range(500, 600)})  # as by OpenAI's own client
_PAUSES = (1.0, 4.0)  # in seconds, before each new try of a busy server
_LONGEST_PAUSE = 30.0
_LONGEST_QUOTE = 300


class Answer(NamedTuple):
    text: str
    is_cut_off: bool  # by the limit on tokens


class Endpoint:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        # No message repeats the URL, which may hold a secret too.
        try:
            parts = urlsplit(url if isinstance(url, str) and re.fullmatch(r"[!-~]+", url) else "")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            raise TenonError("The endpoint's URL has a host or a port that is not valid.") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise TenonError("The endpoint's URL must be like https://HOST/v1, in ASCII and with no spaces.")
        if "@" in parts.netloc:
            raise TenonError("The endpoint's URL must hold no user or password. Pass api_key.")
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise TenonError("The API key must be a string of ASCII, with no spaces or line breaks.")
        path = parts.path.rstrip("/").removesuffix(_PATH) + _PATH
        self._path = path + f"?{parts.query}" * bool(parts.query)
        self._is_secure, self._key, self._timeout = parts.scheme == "https", key, timeout
        self.name = f"{parts.scheme}://{parts.netloc}{path}"

    def reveals_key(self, text: str) -> bool:
        return self._key is not None and text.strip() == self._key

    def complete(self, request: Mapping[str, Any]) -> Answer:
        body = json.dumps(request).encode()
        response, content = self._post(body)
        for pause in _PAUSES:
            if response.status not in _RETRIED:
                break
            asked = response.getheader("Retry-After", "")
            time.sleep(min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
            response, content = self._post(body)
        if 300 <= response.status < 400:
            raise self._error(
                f"redirects (HTTP {response.status}), which is not followed. Name the final URL"
            )
        if response.status != 200:
            raise self._error(f"answered HTTP {response.status}", content)
        try:
            choice = json.loads(content)["choices"][0]
            text = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError, RecursionError):
            text = None
        if not isinstance(text, str):
            raise self._error("gave no chat completion", content)
        text = self._without_key(text.encode(errors="replace").decode())
        return Answer(text, is_cut_off=choice.get("finish_reason") == "length")

    def _post(self, body: bytes) -> tuple[http.client.HTTPResponse, str]:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        connection = kind(self._host, self._port or kind.default_port, timeout=self._timeout)
        headers = {"Content-Type": "application/json", "User-Agent": "jax-tenon"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        late, watch = threading.Event(), None
        try:
            connection.connect()
            # A socket's timeout starts again with every byte, so a slow trickle would never meet it.
            watch = threading.Timer(self._timeout, _cut, (connection.sock, late))
            watch.start()
            connection.request("POST", self._path, body, headers)
            with connection.getresponse() as response:
                content = response.read(_MAX_BYTES + 1)
        except TimeoutError:
            late.set()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            if not late.is_set():
                fault = "cannot be reached" if watch is None else "broke off, or does not speak HTTP"
                raise self._error(fault, getattr(error, "strerror", None) or str(error)) from None
        finally:
            if watch is not None:
                watch.cancel()
            connection.close()
        if late.is_set():
            raise self._error(f"did not answer in {self._timeout:g} seconds")
        if len(content) > _MAX_BYTES:
            raise self._error(f"sent more than {_MAX_BYTES >> 20} MB")
        return response, content.decode(errors="replace")

    def _error(self, fault: str, said: str = "") -> TenonError:
        quote = "".join(filter(str.isprintable, " ".join(self._without_key(said).split())[:_LONGEST_QUOTE]))
        return TenonError(f"{self.name} {fault}" + (f": {quote}" if quote else "."))

    def _without_key(self, text: str) -> str:
        """Some servers repeat a key that they reject. One of a few letters is a placeholder."""
        if self._key is None or len(self._key) < 8:
            return text
        return text.replace(self._key, "[key]").replace(self._key.replace("/", "\\/"), "[key]")


def _cut(line: socket.socket, late: threading.Event) -> None:
    late.set()
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
