"""What a backend needs to choose among kernels by measuring them. See docs/tuning.md."""

from jax_tenon.tuning.bench import Bench
from jax_tenon.tuning.records import Record, search_seconds
from jax_tenon.tuning.triton_compiler import TritonCompiler
from jax_tenon.worker import Worker

__all__ = ["Bench", "Record", "TritonCompiler", "Worker", "search_seconds"]
