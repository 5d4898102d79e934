"""Scores, rankings, classes and pooled states. They have no ending."""

from inferpulse.server.wire.dialect import Json, as_object
from inferpulse.server.wire.dialects.openai import OpenAi
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_usage

_RESULT_FIELDS = ("data", "results", "answers", "scores")


class Scores(OpenAi):
    paths = {
        "/v1/score": "other",
        "/v1/classify": "other",
        "/v1/rerank": "other",
        "/v2/rerank": "other",
        "/generative_scoring": "other",
        "/v1/decisions": "other",
        "/v1/systemone": "other",
    }
    root_paths = {"/score": "other", "/rerank": "other", "/classify": "other", "/pooling": "other"}
    generates = False
    # `/invocations` gives these answers too.
    recognition_order = 7
    needs_answer = False

    def recognises(self, message: Json) -> bool:
        has_usage = type(message.get("usage")) is dict
        return has_usage and any(field in message for field in _RESULT_FIELDS)

    def is_frame(self, message: Json) -> bool:
        return False

    def read(self, message: Json, response: ParsedResponse) -> bool:
        read_usage(as_object(message.get("usage")), response, generates=False)
        if response.input_tokens and response.output_tokens is None:
            response.output_tokens = 0  # a ranking generates nothing, and does not say so
        response.has_no_ending = True
        return False


DIALECT = Scores()
