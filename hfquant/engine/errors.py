"""The exceptions with which the engine declines a model or a call."""


class UnsupportedError(Exception):
    """The engine cannot run this model, or this call, so the plain layers do.

    The message completes "because ..." with one cause. Any cure follows as a sentence, without its full stop.
    """


class HookedError(UnsupportedError):
    """A module has a hook. This has its own class because a hook is often removed again after one call."""
