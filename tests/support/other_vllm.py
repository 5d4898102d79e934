"""A `--middleware` that makes vLLM look like a version in which a hook target has changed."""

from vllm.v1.engine.output_processor import OutputProcessor


class ChangedSignature:
    def __init__(self, app):
        self.app = app
        abort = OutputProcessor.abort_requests
        OutputProcessor.abort_requests = lambda self, ids, internal: abort(self, ids, internal)

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
