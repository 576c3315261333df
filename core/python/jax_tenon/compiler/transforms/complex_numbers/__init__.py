"""Complex expansion: each complex value becomes two real ones, so that no kernel needs a complex type."""

from jax_tenon.compiler.transforms.complex_numbers.split import split_complex

__all__ = ["split_complex"]
