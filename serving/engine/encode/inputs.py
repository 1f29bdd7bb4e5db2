"""An encoding request's texts, as tokens."""

from serving.api.errors import ApiError
from serving.api.requests import EncodingRequest
from serving.engine.checkpoint import Checkpoint
from serving.engine.encode.encoder import Encoder
from serving.engine.encode.pooling import read_json
from serving.engine.tokens import MAX_CHARACTERS_PER_TOKEN, check_tokens, too_long
from serving.weights import ModelError


class Inputs:
    def __init__(self, checkpoint: Checkpoint, encoder: Encoder) -> None:
        self._prompt = encoder.pooling.prompt if encoder.pooling else ""
        self._tokenizer = checkpoint.tokenizer()
        self._vocabulary: int = checkpoint.config.get_text_config().vocab_size
        declared = read_json(checkpoint.folder / "sentence_bert_config.json")
        if "message" in declared.get("modality_config", ()) or declared.get("processing_kwargs"):
            raise ModelError(
                "The model wants a chat template or other work on its texts, which the built-in engine "
                "does not do. Front a server with --url."
            )
        self._lowers: bool = declared.get("do_lower_case", False)
        stated = declared.get("max_seq_length") or self._tokenizer.model_max_length
        self._most_tokens: int = min(stated, encoder.most_tokens)

    def encode(self, request: EncodingRequest) -> list[list[int]]:
        return [
            self._fitted(each, f"input.{index}", request.truncate) for index, each in enumerate(request.input)
        ]

    def _fitted(self, given: str | list[int], param: str, truncate: bool) -> list[int]:
        if not given:
            raise ApiError(400, f"'{param}' is empty.", param=param)
        most, most_characters = self._most_tokens, self._most_tokens * MAX_CHARACTERS_PER_TOKEN
        if isinstance(given, str):
            text = self._prompt + given[:most_characters]
            # Always the same options, since a tokenizer that changes them cannot be shared between threads.
            encoded = self._tokenizer(
                text.lower() if self._lowers else text,
                truncation=True,
                max_length=most + 1,
                return_special_tokens_mask=True,
            )
            tokens, special = encoded["input_ids"], encoded["special_tokens_mask"]
        else:
            tokens = given[: most + 1]
            special = [0] * len(tokens)
        if not truncate and (len(tokens) > most or len(given) > most_characters):
            message = (
                f"The model reads {most} tokens, and '{param}' has more. Split it, or send 'truncate': true."
            )
            raise too_long(message, param)
        if len(tokens) > most:
            del tokens[-1 - special[::-1].index(0)]
        check_tokens(tokens, self._vocabulary, param)
        return list(tokens)
