"""Takes a PyTorch model out as a JAX function. `torch.compile(model, backend="tenon")` needs no import."""

from jax_tenon.torch_bridge.export import to_jax

__all__ = ["to_jax"]
