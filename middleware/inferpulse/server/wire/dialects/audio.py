"""OpenAI's transcriptions and translations. vLLM streams them as it does chat, too."""

from inferpulse.server.wire.dialect import Json, as_object
from inferpulse.server.wire.dialects.openai import OpenAi
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_usage


class Audio(OpenAi):
    paths = {"/v1/audio/transcriptions": "other", "/v1/audio/translations": "other"}
    recognition_order = None
    # Silence is transcribed as nothing.
    needs_answer = False
    text_keys = ("delta",)
    output_mark = b'"transcript.text.delta"'
    notable = rb'error"\s*:'

    def recognises(self, message: Json) -> bool:
        return self.is_frame(message) or _is_whole_transcript(message)

    def is_frame(self, message: Json) -> bool:
        return str(message.get("type")).startswith("transcript.")

    def read(self, message: Json, response: ParsedResponse) -> bool:
        read_usage(as_object(message.get("usage")), response)
        response.ended |= message.get("type") == "transcript.text.done"
        response.has_no_ending |= _is_whole_transcript(message)
        return not response.ended and bool(message.get("delta") or message.get("text"))


def _is_whole_transcript(message: Json) -> bool:
    """With `text` alone, there is nothing in it that we read."""
    has_totals = "usage" in message or "duration" in message
    return has_totals and "text" in message and "type" not in message


DIALECT = Audio()
