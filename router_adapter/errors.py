"""The router's errors, with TGI's status codes and type names."""


class RouterError(Exception):
    status = 500
    error_type = "incomplete_generation"


class InvalidRequestError(RouterError):
    status = 422
    error_type = "validation"


class BodyTooLargeError(InvalidRequestError):
    status = 413


class GenerationError(RouterError):
    status = 424
    error_type = "generation"


class OverloadedError(RouterError):
    status = 429
    error_type = "overloaded"


class UnhealthyError(RouterError):
    status = 503
    error_type = "healthcheck"


class ShardExitedError(RouterError):
    def __init__(self, returncode: int) -> None:
        how = f"signal {-returncode}" if returncode < 0 else f"status {returncode}"
        super().__init__(f"the shard ended with {how}")
        self.explained = returncode > 0  # it has printed its own reason
