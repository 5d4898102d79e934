"""vLLM's own routes that generate. They answer with choices, as OpenAI's do."""

from inferpulse.server.wire.dialects.openai import OpenAi


class VllmGeneration(OpenAi):
    paths = {"/v1/chat/completions/batch": "chat", "/inference/v1/generate": "text_completion"}
    recognition_order = None


DIALECT = VllmGeneration()
