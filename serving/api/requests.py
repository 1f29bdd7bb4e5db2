"""The parameters that the built-in engine honours. It refuses any other, by name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from serving.api.errors import ApiError

# Labels for the caller's own bookkeeping, which change no answer.
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Clients often send these at the value that asks for nothing.
NEUTRAL_VALUES: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "store": False,
    "logprobs": False,
    "logit_bias": {},
    "top_logprobs": 0,
    "tools": [],
    "parallel_tool_calls": False,
    "tool_choice": "none",
    "response_format": {"type": "text"},
}

Text = Annotated[str, Field(min_length=0)]  # A constraint makes pydantic refuse lone surrogates.
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None


class GenerationRequest(Strict):
    model_config = ConfigDict(extra="forbid")

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field([], max_length=32)

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate({name: value for name, value in body.items() if _asks(name, value)})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            param = ".".join(str(part) for part in error["loc"])
            if error["type"] != "extra_forbidden":
                raise ApiError(400, f"Invalid '{param}': {error['msg']}.", param=param) from None
            other = f" other than {json.dumps(NEUTRAL_VALUES[param])}" if param in NEUTRAL_VALUES else ""
            message = f"This fleet's engine does not support '{param}'{other}."
            raise ApiError(400, message, param=param, code="unsupported_parameter") from None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("this fleet's engine reads text parts only")
        return "\n".join(part["text"] for part in content)


class ChatRequest(GenerationRequest):
    messages: list[Message]
    max_completion_tokens: int | None = Field(None, ge=1)


class CompletionRequest(GenerationRequest):
    prompt: Text
    max_tokens: int | None = Field(16, ge=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: Any) -> Any:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


def _asks(name: str, value: Any) -> bool:
    if value is None or name in LABELS:
        return False
    neutral = NEUTRAL_VALUES.get(name)
    # By type too: `logprobs: 0` asks for something, though 0 == False.
    return not (type(value) is type(neutral) and value == neutral)
