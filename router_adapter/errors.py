"""The router's errors, with TGI's status codes and type names."""

import re

_LIMIT = re.compile(r"limit of [\d,.]+ (MiB|seconds|characters|pixels)")


class RouterError(Exception):
    status = 500
    error_type = "incomplete_generation"

    def __init__(self, message: str, cause: str | None = None) -> None:
        """`cause` is for the log. A message quotes a request only after its first colon."""
        super().__init__(message)
        ours, _, detail = message.partition(": ")
        limit = _LIMIT.search(detail)
        self.cause = cause or (f"{ours} ({limit[0]})" if limit else ours)

    def tgi_body(self) -> dict[str, object]:
        return {"error": str(self), "error_type": self.error_type}

    def openai_body(self) -> dict[str, object]:
        """OpenAI's clients show only a nested message; TGI's read the two other fields."""
        error = {"message": str(self), "type": self.error_type, "http_status_code": self.status}
        return {"error": error, "error_type": self.error_type}

    def body(self, path: str) -> dict[str, object]:
        return self.openai_body() if path.startswith("/v1/") else self.tgi_body()


class InvalidRequestError(RouterError):
    status = 422
    error_type = "validation"


class TemplateError(InvalidRequestError):
    error_type = "template_error"


class ToolError(InvalidRequestError):
    error_type = "tool_error"


class BodyTooLargeError(InvalidRequestError):
    status = 413


class BodyTooSlowError(InvalidRequestError):
    status = 408


class NotFoundError(InvalidRequestError):
    status = 404


class UnauthorizedError(RouterError):
    status = 401


class ClientLeftError(RouterError):
    """It disconnected, or stopped reading."""

    status = 499  # nginx's
    error_type = "dropped"


class GenerationError(RouterError):
    status = 424
    error_type = "generation"


class ShardLostError(GenerationError):
    """The shard has died or frozen."""


class OverloadedError(RouterError):
    status = 429
    error_type = "overloaded"


class UnhealthyError(RouterError):
    status = 503
    error_type = "healthcheck"


class ShuttingDownError(UnhealthyError):
    def __init__(self) -> None:
        super().__init__("the server shut down before the request was done")


class ShardExitedError(RouterError):
    def __init__(self, returncode: int) -> None:
        how = f"signal {-returncode}" if returncode < 0 else f"status {returncode}"
        super().__init__(f"the shard ended with {how}")
        self.explained = returncode > 0  # it has printed its own reason
