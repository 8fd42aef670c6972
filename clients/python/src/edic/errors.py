"""What a call can raise. After any of these, the documents are unchecked."""


class EdicError(Exception):
    """The guard gave no answer."""


class Unreachable(EdicError):
    """The connection could not be made, or broke."""


class TimedOut(EdicError):
    """No reply came within the client's timeout."""


class MalformedReply(EdicError):
    """The reply is not one that the guard would send."""


class StatusError(EdicError):
    """The server answered with an error. `code` is None if it came from something else, such as a proxy."""

    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def __str__(self) -> str:
        return f"{self.message} ({self.code or 'HTTP'} {self.status})"


class Unauthorized(StatusError):
    """The key is missing or wrong."""


class InvalidRequest(StatusError):
    """The request is malformed, is past a limit, or needs a model that the bundle lacks."""


class Overloaded(StatusError):
    """The server was still full when the retries or the time ran out."""
