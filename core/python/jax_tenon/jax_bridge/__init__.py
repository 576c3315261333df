"""Joins Tenon to JAX. Every use of JAX's private modules is in this package."""


def initialize() -> None:
    """Registers every installed backend. JAX calls this through the `jax_plugins` entry point."""
    from jax_tenon.jax_bridge import fit

    try:
        with fit.starting():
            fit.try_if_untested()
            from jax_tenon.jax_bridge import registration

            registration.register_installed_backends()
    except fit.MisfitError as error:
        fit.refuse_platforms(error)
