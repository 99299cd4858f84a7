"""The one error that is shown to users without a traceback."""


class UsageError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""
