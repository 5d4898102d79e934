"""Routes that may answer in any format: SageMaker's, Vertex AI's, and the operator's own."""

from inferpulse.server.wire.dialects.openai import OpenAi


class AnyFormat(OpenAi):
    paths = {}
    root_paths = {"/invocations": "other", "/vertex_generate": "other"}
    recognition_order = None
    needs_answer = False


DIALECT = AnyFormat()
