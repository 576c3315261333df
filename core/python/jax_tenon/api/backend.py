"""What a backend implements. Its class is an entry point in the group `jax_tenon.backends`."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

from jax_tenon.api.errors import TenonError

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator
    from jax_tenon.runtime.forwarding import ForwardingBackend

BACKEND_GROUP = "jax_tenon.backends"

T = TypeVar("T")


class BaseBackend(abc.ABC):
    """What the two kinds share: `Backend`, which compiles, and `ForwardingBackend`. Not public.

    Every installed backend is imported and constructed whenever JAX starts, so both must be cheap.
    """

    name: ClassVar[str]
    """The short name. "cpu" gives the JAX platform `tenon_cpu`."""

    simulated: ClassVar[bool] = False
    """Whether the device is a simulation. It is then never the default, and starts only when named."""

    @property
    def platform(self) -> str:
        """The name for `JAX_PLATFORMS` and `jax.devices`."""
        return f"tenon_{self.name}"

    def cache_key(self) -> str:
        """Whatever generated code depends on besides this package, its driver and the target.

        The version of an outside compiler belongs here, and so does a setting that changes the code.
        """
        return ""

    # Each kind answers these for the core. The prefix keeps them clear of a vendor's own names.

    @abc.abstractmethod
    def _tenon_key_files(self) -> list[Path]:
        """The files to hash into cache keys, besides the Python sources."""

    @abc.abstractmethod
    def _tenon_visit(
        self, compiling: Callable[[Backend], T], forwarding: Callable[[ForwardingBackend], T]
    ) -> T:
        """The visitor pattern: calls `compiling` for a `Backend`, and `forwarding` for the other kind."""


class Backend(BaseBackend):
    """One kind of device: a driver that runs code, and a generator that writes it."""

    replaces_stock_cpu: ClassVar[bool] = False
    """Whether the backend also answers to `cpu`, and ranks below every accelerator."""

    visible_devices_option: ClassVar[str | None] = None
    """JAX's option that lists the devices to open, in which `jax.distributed` stores `local_device_ids`."""

    @property
    def reported_platform(self) -> str:
        """The name that the client reports, by which JAX picks lowerings and features."""
        return "cpu" if self.replaces_stock_cpu else self.platform

    def driver_library(self) -> Path:
        """The library that exports `TenonGetDriver`: `libtenon_NAME_driver.so` in the backend's package.

        A backend whose driver is in an extension module returns that module's file.
        """
        package = importlib.import_module(type(self).__module__.partition(".")[0])
        file_name = f"libtenon_{self.name}_driver.so"
        # An editable install spreads a package over several folders.
        for folder in getattr(package, "__path__", ()):
            if (path := Path(folder, file_name)).is_file():
                return path
        raise TenonError(f"{package.__name__} has no {file_name}. Reinstall the backend's wheel.")

    @abc.abstractmethod
    def code_generator(self, target: str) -> CodeGenerator:
        """The generator for devices whose driver describes them with `target`."""

    def _tenon_key_files(self) -> list[Path]:
        return [self.driver_library()]

    def _tenon_visit(
        self, compiling: Callable[[Backend], T], forwarding: Callable[[ForwardingBackend], T]
    ) -> T:
        return compiling(self)
