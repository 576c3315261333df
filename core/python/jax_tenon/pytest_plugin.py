"""The conformance kit as pytest tests. A test file asks for it, and nothing else loads it:

pytest_plugins = ["jax_tenon.pytest_plugin"]

def test_driver(tenon_driver_check):
    tenon_driver_check("tenon_acme")

def test_operation(tenon_operation_check):
    tenon_operation_check("tenon_acme")
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.installed import NoDriverError
from jax_tenon.support.worker import Worker
from jax_tenon.tools.conformance import kit, report
from jax_tenon.tools.conformance.driver_checks.runner import NAMES, DriverChecker, Standing
from jax_tenon.tools.conformance.worker import ONE_BLAS_THREAD, device_kind, worker_on

__all__ = ["tenon_driver_check", "tenon_operation_check"]


class _Processes:
    """Tests share them, since they are slow to start."""

    def __init__(self, stack: ExitStack) -> None:
        self.oracle = stack.enter_context(Worker(ONE_BLAS_THREAD))
        self.checker = functools.cache(lambda subject: stack.enter_context(DriverChecker(subject)))
        self.device = functools.cache(lambda platform: stack.enter_context(worker_on(platform)))


@pytest.fixture(scope="module")
def _tenon_processes() -> Iterator[_Processes]:
    with ExitStack() as stack:
        yield _Processes(stack)


@contextmanager
def _plain_failures() -> Iterator[None]:
    """The kit's own frames would only hide the message."""
    try:
        yield
    except NoDriverError as reason:
        raise pytest.skip.Exception(str(reason)) from None
    except TenonError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


@pytest.fixture(params=NAMES)
def tenon_driver_check(
    request: pytest.FixtureRequest, _tenon_processes: _Processes
) -> Callable[[str | os.PathLike[str]], None]:
    """Makes a test of each driver check. Call it with a platform, or the `Path` of a driver library."""

    def run(subject: str | os.PathLike[str]) -> None:
        with _plain_failures():
            checker = _tenon_processes.checker(
                subject if isinstance(subject, str) else Path(subject).resolve()
            )
            checker.describe_device()
            result = checker.result(request.param)
        if result.failed:
            pytest.fail(result.explanation, pytrace=False)
        if result.standing is not Standing.PASSED:
            pytest.skip(result.detail)

    return run


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "tenon_operation_check" in metafunc.fixturenames:  # only then is jaxlib imported
        metafunc.parametrize("tenon_operation_check", kit.available_ops(), indirect=True)


@pytest.fixture
def tenon_operation_check(
    request: pytest.FixtureRequest, _tenon_processes: _Processes
) -> Callable[..., None]:
    """Makes a test of each operation. Call it with a platform, and perhaps `sample` and `seed`."""

    def run(platform: str, *, sample: float = 1, seed: int = 0) -> None:
        with _plain_failures():
            cases = kit.choose_cases([request.param], share=sample, seed=seed)
            device = _tenon_processes.device(platform)
            device_kind(device, platform)
            outcomes = list(kit.run_cases(device, _tenon_processes.oracle, cases))
        if failures := report.failures(outcomes):
            pytest.fail("\n".join([report.summary(outcomes), *failures]), pytrace=False)

    return run
