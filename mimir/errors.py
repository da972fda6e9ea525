"""The error for a request that cannot be answered as it is written."""


class RequestError(ValueError):
    """A request's context, decision, task or label is malformed or too large. The message names the part at fault."""
