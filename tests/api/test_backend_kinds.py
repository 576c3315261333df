"""The two kinds of backend are siblings: neither has the other's members."""

from pathlib import Path

import pytest

from jax_tenon import Backend
from jax_tenon.forwarding import ForwardingBackend
from jax_tenon.runtime.installed import report_backends
from jax_tenon.tools.cli.main import main
from jax_tenon.tools.conformance.execution import claiming_libraries
from jax_tenon_cpu import CpuBackend


def test_a_forwarding_backend_has_no_driver_and_no_generator():
    assert not issubclass(ForwardingBackend, Backend)
    assert not {"driver_library", "code_generator"} & set(dir(ForwardingBackend))


def test_a_command_that_needs_a_driver_says_that_there_is_none(tmp_path, capsys):
    assert main(["library", "tenon_tpu", "--output", str(tmp_path)]) == 2
    assert "tenon_tpu forwards to another PJRT library, and has no driver" in capsys.readouterr().err


def test_the_kit_suspects_no_kernel_library_of_a_forwarding_backend(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tenon_tpu")
    assert claiming_libraries(None) == []


@pytest.mark.parametrize(
    ("inner", "file"), [(Path("/lib.so"), Path("/lib.so")), (CpuBackend(), CpuBackend().driver_library())]
)
def test_a_report_names_the_library_and_does_not_open_it(monkeypatch, inner, file):
    monkeypatch.setattr("jax_tenon_tpu.TpuBackend.missing_hardware", lambda self: None)
    monkeypatch.setattr("jax_tenon_tpu.TpuBackend.library", lambda self: inner)
    (report,) = (x for x in report_backends() if x.name == "tpu")
    assert (report.driver_library, report.devices, report.problem) == (file, (), None)
