"""SGLang's own API. It shares `/generate` with TGI, so it is known there by its answers.

Each frame repeats all the text so far, and a failure comes as a finish reason.
"""

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_count, as_object
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts
from inferpulse.server.wire.whole import note_choice


class Sglang(Dialect):
    root_paths = {"/encode": "embeddings"}
    recognition_order = 8
    needs_answer = False
    batches_are_lists = True
    text_keys = ("text",)
    output_mark = b'"meta_info":'
    notable = rb'error"\s*:|finish_reason"\s*:\s*\{'

    def recognises(self, message: Json) -> bool:
        return not {"prompt_tokens", "finish_reason"}.isdisjoint(self.identity(message))

    def is_frame(self, message: Json) -> bool:
        return self.identity(message).get("finish_reason", "absent") is None

    def identity(self, message: Json) -> Json:
        return as_object(message.get("meta_info"))

    def read(self, message: Json, response: ParsedResponse) -> bool:
        meta, index = self.identity(message), message.get("index", 0)
        ending = as_object(meta.get("finish_reason"))
        is_embedding = "embedding" in message
        ended_before = response.choices_ended
        note_choice(response, index, ended=bool(ending) or is_embedding)
        if response.choices_seen.bit_count() > 1 and not is_embedding:
            # The choices of one prompt cannot be told from the answers to several.
            response.input_tokens = response.cached_tokens = None
        elif is_embedding and (count := as_count(meta.get("prompt_tokens"))):
            response.input_tokens = (response.input_tokens or 0) + count
        else:
            read_counts(response, meta.get("prompt_tokens"), None, meta.get("cached_tokens"))
        # Most frames are not parsed, so only the count in a choice's last one is known.
        count = as_count(meta.get("completion_tokens"))
        if count is not None and response.choices_ended != ended_before:
            response.output_tokens = (response.output_tokens or 0) + count
        if ending.get("type") == "abort":
            response.error = "engine_abort"
            dialect.read_error(ending, response)
            return False
        if is_embedding:
            response.ended = True
        elif ending:
            is_string = isinstance(ending.get("matched"), str)
            dialect.read_ending("stop_sequence" if is_string else ending.get("type"), response)
        return bool(count or message.get("text"))

    def error_body(self, problem: Problem) -> Json:
        return {"error": {"message": problem.message, "type": problem.code, "code": problem.status}}


DIALECT = Sglang()
