"""The ways a command ends early without being broken."""


class UserError(ValueError):
    """Bad input or settings. The command line prints the message alone, so it names the cause and the fix."""


class Stopped(BaseException):
    """Ctrl-C or SIGTERM arrived, and the work so far is saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def require_positive(section: str, settings: object, names: str) -> None:
    """`names` are space-separated fields of `settings`; one that is None is left to its default rule."""
    for name in names.split():
        value = getattr(settings, name)
        if value is not None and not value > 0:
            raise UserError(f"{section}.{name} must be above 0, not {value}.")
