"""Joins Tenon to JAX. Every use of JAX's private modules is in this package."""


def initialize() -> None:
    """Registers every installed backend. JAX calls this through the `jax_plugins` entry point."""
    try:
        from jax_tenon._core import call_with_headroom
    except ImportError:
        _register()  # each backend reports it when it is asked for
    else:
        call_with_headroom(_register)  # JAX starts at its first use, which may be deep in a recursion


def _register() -> None:
    from jax_tenon.jax_bridge import fit

    try:
        with fit.starting():
            fit.try_if_untested()
            from jax_tenon.jax_bridge import registration

            registration.register_installed_backends()
    except fit.MisfitError as error:
        fit.refuse_platforms(error)
