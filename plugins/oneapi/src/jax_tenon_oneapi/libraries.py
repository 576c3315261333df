"""Chooses who multiplies matrices. JAX imports this at every start, so it must stay light."""

from __future__ import annotations

import os
from importlib import metadata
from typing import TYPE_CHECKING

from jax_tenon import TenonError
from jax_tenon_oneapi import onednn_probe

if TYPE_CHECKING:
    from jax_tenon.codegen import KernelLibrary

_CHOICES = ("tenon", "triton", "onednn")


def libraries(target: str) -> tuple[KernelLibrary, ...]:
    """What these decline goes to Tenon's own kernels."""
    choice = _choice()
    if choice not in _CHOICES:
        raise TenonError(f"TENON_ONEAPI_GEMM must be one of {', '.join(_CHOICES)}, not {choice!r}.")
    if choice == "triton":
        version = _triton_version()
        if version is None:
            raise TenonError("TENON_ONEAPI_GEMM=triton needs Triton: pip install 'jax-tenon-oneapi[triton]'")
        from jax_tenon_oneapi.triton_gemm.library import TritonGemm

        return (TritonGemm(target, version), *_onednn(target, takes_all=False))
    return _onednn(target, takes_all=choice == "onednn")


def cache_key() -> str:
    choice, onednn = _choice(), onednn_probe.installation()
    if choice == "triton":
        tuning = [os.environ.get(f"TENON_{name}") for name in ("TUNING", "TUNING_DIR", "TUNING_SECONDS")]
        return repr((choice, onednn, _triton_version(), tuning))
    return repr((choice, onednn))


def _onednn(target: str, takes_all: bool) -> tuple[KernelLibrary, ...]:
    """One that is installed but unusable stays in the list, so that `tenon explain` can say why."""
    installation = onednn_probe.installation()
    is_named = os.environ.get("TENON_ONEDNN", "") not in ("", "off")
    if not installation.usable and (takes_all or is_named):
        raise TenonError(f"oneDNN was asked for, but {installation.text}.")
    if not installation.found:
        return ()
    from jax_tenon_oneapi.onednn import OneDnn

    return (OneDnn(target, takes_all),)


def _choice() -> str:
    return os.environ.get("TENON_ONEAPI_GEMM") or "tenon"


def _triton_version() -> str | None:
    try:
        return metadata.version("triton-xpu")
    except metadata.PackageNotFoundError:
        return None
