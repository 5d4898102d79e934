"""Routes that may answer in any format: SageMaker's, and the paths that the operator names."""

from inferpulse.wire.dialects.openai import OpenAi


class AnyFormat(OpenAi):
    paths = {}
    root_paths = {"/invocations": "other"}
    recognition_order = None
    needs_answer = False


DIALECT = AnyFormat()
