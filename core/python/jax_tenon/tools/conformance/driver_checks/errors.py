"""The two ways in which a check ends without passing."""


class BrokenPromiseError(Exception):
    """The text says what the driver did."""


class NotApplicableError(Exception):
    """The text says why the promise cannot be tried here."""
