"""Asks a language model for rewrites of a kernel, and tells it how each one fared."""

from __future__ import annotations

import copy
import json
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Proposer, Space, Trial, describe, shortened
from jax_tenon.tools.autotune.kernels.endpoint import Endpoint
from jax_tenon.tools.autotune.kernels.parameters import SOURCE
from jax_tenon.tools.autotune.report import duration

_RULES = """\
You make numerical kernels faster. Answer with one complete Python module, imports included, in one \
```python block. It must define `kernel` in one of two forms:
- Pallas or JAX: `kernel(*inputs)` returns the results. It is compiled with jax.jit.
- Triton: `kernel(*inputs, *results)` launches @triton.jit functions, which write every element of the \
results. Its arrays are contiguous, and have only shape, dtype, ndim, numel() and stride(). \
There is no PyTorch.
Name each array in the signature, and fix every other parameter in the code. The module is checked against \
the reference on inputs that you do not see, and then timed. It must not change its inputs or call back to \
the host."""
_FAILURES = {
    "build": "did not compile",
    "wrong": "is wrong",
    "error": "raised an error",
    "crashed": "crashed the process",
    "hung": "did not end in time",
}
_CODE = re.compile(r"^[ \t]*```(\w*)[ \t\r]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_RECENT = 4  # rewrites that the model sees again, besides the fastest
_TRIES = 3
_MAX_DETAIL = 2000


class ChatProposer(Proposer):
    """Proposes source for `tune_kernel`, from the OpenAI-compatible endpoint at `url`.

    The kernel's and the reference's source are sent there, and what comes back is run with your rights.
    `options` join each request, and `timeout` is the seconds for one.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        api_key_variable: str | None = None,
        instructions: str = "",
        options: Mapping[str, Any] | None = None,
        timeout: float = 300,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise TenonError(f"The model must be a name that the endpoint knows, not {model!r}.")
        if not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise TenonError(
                f"The timeout must be a number of seconds above 0, up to a day, not {timeout!r}."
            )
        try:
            self._request = json.loads(json.dumps({**(options or {}), "model": model, "stream": False}))
        except (TypeError, ValueError) as error:
            raise TenonError(f"The options must be a dict that JSON can hold: {error}.") from None
        if api_key_variable is not None:
            if api_key is not None:
                raise TenonError("Pass api_key or api_key_variable, not both.")
            # It is not named, in case the key itself was passed in its place.
            if not (api_key := os.environ.get(str(api_key_variable), "").strip()):
                raise TenonError("The environment variable that api_key_variable names is not set.")
        self._endpoint = Endpoint(url, api_key, timeout)
        self._instructions, self._task = str(instructions), ""

    def propose(self, space: Space, trials: Sequence[Trial]) -> Candidate | None:
        if not self._task:
            raise TenonError("A ChatProposer works only with tune_kernel, which tells it of the kernel.")
        messages = self._conversation(trials)
        known = {trial.candidate.get(SOURCE): trial for trial in trials}
        for _ in range(_TRIES):
            answer, is_cut_off = self._endpoint.complete({**self._request, "messages": messages})
            if is_cut_off:
                # A whole block in it may be only a draft, and all of it may fill the model's context.
                answer = shortened(answer, _MAX_DETAIL)
                fault, reply = "was cut off at the limit on tokens", " Be briefer."
            elif (source := _source_in(answer)) is None:
                fault, reply = "held no whole ```python block", ""
            elif source in known:
                fault, reply = "repeated an earlier rewrite", f" {_verdict(known[source])}"
            else:
                return {SOURCE: source}
            messages += _exchange(answer or "(nothing)", f"Your answer {fault}.{reply} Try again.")
        raise TenonError(f"{self._endpoint.name} gave no new code in {_TRIES} answers. The last {fault}.")

    def _conversation(self, trials: Sequence[Trial]) -> list[dict[str, str]]:
        """The messages, rebuilt from the trials so that they stay short and resume an earlier search."""
        own = sorted((x for x in trials if SOURCE not in x.candidate), key=_seconds)
        rewrites = [x for x in trials if SOURCE in x.candidate]
        fastest = min(rewrites, key=_seconds, default=None)
        shown = [x for x in rewrites[:-_RECENT] if x is fastest and x.seconds] + rewrites[-_RECENT:]
        start = [f"The present kernel, with {describe(x.candidate)}: {_verdict(x)}" for x in own[:1]]
        task = "\n\n".join(filter(None, [self._task, *start, self._instructions, "Write a faster one."]))
        messages = [{"role": "system", "content": _RULES}, {"role": "user", "content": task}]
        for trial in shown:
            wish = "Mend it, or try another way." if trial.failure else "Write a faster one."
            messages += _exchange(f"```python\n{trial.candidate[SOURCE]}```", f"{_verdict(trial)}\n{wish}")
        return messages


def briefed(proposer: ChatProposer, task: str) -> ChatProposer:
    """A copy of the proposer with its task set, so that the user's own may serve several kernels."""
    proposer = copy.copy(proposer)
    proposer._task = task
    return proposer


def variables_with_key(proposer: ChatProposer) -> list[str]:
    return [name for name, value in os.environ.items() if proposer._endpoint.reveals_key(value)]


def _source_in(answer: str) -> str | None:
    """The last block that defines the kernel: drafts come before it, and examples of its use after."""
    blocks = [code for language, code in _CODE.findall(answer) if language.lower() in ("", "py", "python")]
    defining = [code for code in blocks if re.search(r"^\s*(def kernel\b|kernel *=)", code, re.MULTILINE)]
    return textwrap.dedent((defining or blocks)[-1]).strip() + "\n" if blocks else None


def _verdict(trial: Trial) -> str:
    if trial.failure is None:
        return f"It is right, and takes {duration(trial.seconds)}."
    return f"It {_FAILURES.get(trial.failure, 'failed')}: {shortened(trial.detail, _MAX_DETAIL)}"


def _exchange(answer: str, reply: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": answer}, {"role": "user", "content": reply}]


def _seconds(trial: Trial) -> float:
    return math.inf if trial.seconds is None else trial.seconds
