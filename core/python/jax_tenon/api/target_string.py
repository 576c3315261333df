"""Reads the target string with which a driver describes its device."""

from __future__ import annotations

from typing import NoReturn

from jax_tenon.api.errors import TenonError


class _Fields(dict[str, str]):
    def __missing__(self, key: str) -> NoReturn:
        raise TenonError(f"The target has no field {key!r}. It has: {', '.join(self) or 'none'}.")


def target_fields(target: str) -> dict[str, str]:
    """The fields of a target such as "chip=a1;units=8". Indexing by one that it lacks is a `TenonError`."""
    fields = _Fields()
    for pair in filter(None, target.split(";")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise TenonError(f"The target {target!r} is not of the form key=value;key=value.")
        fields[key] = value
    return fields
