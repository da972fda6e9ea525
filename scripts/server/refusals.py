"""What the server refuses, and the form in which it says so."""

from collections.abc import Mapping, Sequence

from pydantic_core import to_json
from starlette.responses import Response

MOST_ROWS = 1024  # of requests, questions or texts in one body
MOST_HITS = 1000


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


class Refusal(Exception):
    """A request that gets no answer. `where` leads to the part of it that is at fault."""

    def __init__(
        self, status: int, message: str, where: Sequence[str | int] = (), headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.where, self.headers = status, message, list(where), headers

    def response(self) -> Response:
        """Decision clients read `detail`, and OpenAI's read `error`."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        message = f"{'.'.join(map(str, self.where[1:]))}: {self.message}" if self.where[1:] else self.message
        content = {
            "detail": [{"loc": self.where, "msg": self.message, "type": kind}],
            "error": {"message": message, "type": kind},
        }
        return json_response(content, self.status, self.headers)


def overloaded(seconds: int) -> Refusal:
    return Refusal(429, "the server is busy; try again shortly", headers={"Retry-After": str(seconds)})


def only_text() -> Refusal:
    return Refusal(422, "these models read text, so images and other files cannot be sent", ["body", "assets"])
