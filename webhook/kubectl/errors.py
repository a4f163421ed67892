"""Errors that end a command, and sanitization of untrusted text for the terminal."""

import click


class CommandError(click.ClickException):
    """Prints one line to stderr and exits with code 1, as kubectl does."""

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_text(message))


class ForbiddenError(CommandError):
    pass


class NotFoundError(CommandError):
    pass


def sanitize_text(text: str) -> str:
    """Replace control characters in `text` with spaces, so that it cannot move the cursor or add a line."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
