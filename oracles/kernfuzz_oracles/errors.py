"""The exceptions that declarations and truths raise."""


class DeclarationError(ValueError):
    """A declaration was given a bad argument."""


class Discard(Exception):
    """The truth does not apply to this case. Raised by `assume`."""


class Unfollowable(Exception):
    """The truth took a step that the error budget cannot follow."""


class GraphTooLarge(MemoryError):
    """The steps of a truth, which are all kept until its case is judged, do not fit in memory."""
