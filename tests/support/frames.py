"""Stream frames as OpenAI-style servers write them."""

import json

DONE = "data: [DONE]\n\n"


def sse(data, event=None):
    return (f"event: {event}\n" if event else "") + f"data: {json.dumps(data)}\n\n"


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return sse({"id": "chatcmpl-1", "model": "tiny", "choices": [choice]})


def usage(prompt, completion, cached=None):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    if cached is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return sse({"id": "chatcmpl-1", "model": "tiny", "choices": [], "usage": counts})


ROLE = chunk(role="assistant", content="")
TOKEN = chunk(content="word")
STOP = chunk("stop")
ANSWER = [ROLE, TOKEN, TOKEN, TOKEN, STOP, usage(7, 3), DONE]
COMPLETION = {
    "id": "chatcmpl-1",
    "model": "tiny",
    "choices": [{"index": 0, "message": {"content": "word"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 7, "completion_tokens": 3},
}
