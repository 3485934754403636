"""The one kind of error that is the user's to fix."""


class UserError(ValueError):
    """Bad input or settings. The command line prints the message alone, so it names the cause and the fix."""
