"""How any part of the engine declines."""


class UnsupportedError(Exception):
    """The engine cannot run this model, or this call, so the plain layers do. The message completes "because ..."."""


class HookedError(UnsupportedError):
    """A module has a hook. Unlike other changes to a model, that is often undone after one call."""
