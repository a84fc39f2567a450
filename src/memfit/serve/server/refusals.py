"""The ways to turn a request down, with text-embeddings-inference's names for them."""

import math
from typing import Final

# OpenAI's clients can send the ids of OpenAI's own tokenizer, which would give vectors that mean nothing.
FOREIGN_IDS: Final = (
    "holds token ids that lack this model's special tokens, so they may be OpenAI's: send text, or the ids "
    "that /tokenize gives. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
)


class Refusal(Exception):
    status = 422
    kind = "Validation"

    def __init__(self, message: str = "", headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.headers = headers or {}


class Malformed(Refusal):
    status = 400


class Empty(Refusal):
    status, kind = 400, "Empty"


class Unauthorized(Refusal):
    status, kind = 401, "Unauthorized"


class Unknown(Refusal):
    status, kind = 404, "NotFound"


class WrongMethod(Refusal):
    status = 405


class TooSlow(Refusal):
    status = 408


class TooLarge(Refusal):
    status = 413


class Failed(Refusal):
    status, kind = 424, "Backend"


class Overloaded(Refusal):
    status, kind = 429, "Overloaded"

    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(message, {"retry-after": str(max(1, math.ceil(retry_seconds)))})


class HungUp(Refusal):
    status = 499  # as nginx logs it; nobody is there to be told


class NotReady(Refusal):
    status, kind = 503, "Unhealthy"
