"""The errors that Tenon reports to users."""


class TenonError(Exception):
    """A failure whose message is written for the user."""


class UnsupportedError(TenonError):
    """The program is valid, but Tenon cannot compile it. PJRT reports UNIMPLEMENTED."""


class InvalidProgramError(TenonError):
    """The program is malformed. PJRT reports INVALID_ARGUMENT."""
