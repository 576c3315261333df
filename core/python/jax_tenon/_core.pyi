def pjrt_api(stablehlo_major: int, stablehlo_minor: int, stablehlo_patch: int, /) -> object:
    """The `PJRT_Api` table, in a capsule."""

def register_ffi_type(name: str, type_id: object, type_info: object | None) -> None:
    """Records how to free FFI states of a type. The arguments are `jax.ffi.register_ffi_type`'s capsules."""
