"""What a backend implements. Its class is an entry point in the group `jax_tenon.backends`."""

from __future__ import annotations

import abc
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from jax_tenon.errors import TenonError

if TYPE_CHECKING:
    from jax_tenon.codegen import CodeGenerator

BACKEND_GROUP = "jax_tenon.backends"


class Backend(abc.ABC):
    """One kind of device: a driver that runs code, and a generator that writes it.

    Every installed backend is imported and constructed whenever JAX starts, so both must be cheap.
    """

    name: ClassVar[str]
    """The short name. "cpu" gives the JAX platform `tenon_cpu`."""

    replaces_stock_cpu: ClassVar[bool] = False
    """Whether the backend also answers to `cpu`, and ranks below every accelerator."""

    simulated: ClassVar[bool] = False
    """Whether the device is a simulation. It is then never the default, and starts only when named."""

    @property
    def platform(self) -> str:
        """The name for `JAX_PLATFORMS` and `jax.devices`."""
        return f"tenon_{self.name}"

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

    def cache_key(self) -> str:
        """Whatever generated code depends on besides this package, its driver and the target.

        The version of an outside compiler belongs here, and so does a setting that changes the code.
        """
        return ""

    @abc.abstractmethod
    def code_generator(self, target: str) -> CodeGenerator:
        """The generator for devices whose driver describes them with `target`."""
