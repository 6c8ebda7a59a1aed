"""The exceptions that declarations and truths raise."""


class DeclarationError(ValueError):
    """A declaration was given a bad argument."""


class Discard(Exception):
    """The truth does not apply to this case. Raised by `assume`."""


class Unfollowable(Exception):
    """The truth took a step that the error budget cannot follow."""
