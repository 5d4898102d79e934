"""`inferpulse.transformers.generate`, on real models with random weights."""

import subprocess
import sys
import threading

import pytest
import torch
import transformers
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import inferpulse
from inferpulse.transformers import generate
from tests.support.client import data_of, ending, events_of, kinds
from tests.support.waiting import wait_until

PROMPT = torch.tensor([[5, 6, 7, 8]])
PADDED = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]),
}


def tiny_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_positions": 4096, "n_embd": 16, "n_layer": 1, "n_head": 1, "vocab_size": 64}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def model():
    return tiny_model()


def says(*rows):
    """Makes each row produce those tokens, and then the last of them for ever."""
    start = []

    def force(input_ids, scores):
        start.append(input_ids.shape[1])
        step, scores = start[-1] - start[0], torch.full_like(scores, -1e4)
        for row in range(len(scores)):
            tokens = rows[row % len(rows)]
            scores[row, tokens[min(step, len(tokens) - 1)]] = 0
        return scores

    return {"logits_processor": [force]}


def endings(timeline):
    completed = [event["data"] for event in events_of(timeline, "generation_completed")]
    return sorted((one["index"], one["output_tokens"], one["finish_reason"]) for one in completed)


def test_importing_inferpulse_does_not_import_transformers():
    script = "import inferpulse, sys; inferpulse.transformers.generate; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers"} & set(loaded)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": tiny_model(1)},
    ],
    ids=["greedy", "sampled", "beams", "prompt lookup", "assisted"],
)
def test_it_returns_what_the_model_does_and_gives_a_full_timeline(handling, model, options):
    arguments = {"inputs": PROMPT, "max_new_tokens": 12, "min_new_tokens": 12, **options}
    torch.manual_seed(1)
    expected = model.generate(**arguments).tolist()
    torch.manual_seed(1)
    timeline = handling(lambda request: generate(model, **arguments).tolist())
    assert handling.response.json() == expected
    assert ending(timeline) == ("completed", "length")
    assert (timeline["input_tokens"], timeline["output_tokens"]) == (4, 12)
    assert [phase["name"] for phase in timeline["phases"]] == ["prefill", "decode"]
    assert 0 < timeline["ttft_s"] < timeline["duration_s"]


def test_each_row_of_a_batch_has_its_own_prompt_and_ending(handling, model):
    arguments = {**PADDED, "max_new_tokens": 6, **says([9, 9, 1], [9])}
    timeline = handling(lambda request: generate(model, **arguments).tolist())
    assert endings(timeline) == [(0, 3, "stop"), (1, 6, "length")]
    assert data_of(timeline, "stop_condition_reached")["condition"] == "end_of_sequence"
    assert timeline["input_tokens"] == 6


@pytest.mark.parametrize("padding", [0, 1], ids=["its own padding", "padded with its end token"])
def test_a_row_that_the_callers_own_criterion_stops_does_not_count_its_padding(
    handling, model, padding
):
    def stop_first_row(input_ids, scores):
        return torch.tensor([input_ids.shape[1] >= 6, False])

    arguments = {**PADDED, "max_new_tokens": 6, "stopping_criteria": [stop_first_row], **says([9])}
    timeline = handling(lambda _: generate(model, **arguments, pad_token_id=padding).tolist())
    assert endings(timeline) == [(0, 2, "stop"), (1, 6, "length")]


def test_several_answers_and_several_calls_count_each_prompt_once(handling, model):
    def handler(request):
        arguments = {"inputs": PROMPT, "max_new_tokens": 2, **says([9])}
        generate(model, **arguments, do_sample=True, num_return_sequences=2)
        generate(model, **arguments)

    timeline = handling(handler)
    assert endings(timeline) == [(index, 2, "length") for index in range(3)]
    assert timeline["input_tokens"] == 8


def test_an_encoder_decoder_and_embedded_prompts_are_counted_too(handling, model):
    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0)
    )

    def handler(request):
        generate(t5, input_ids=PROMPT, max_length=4, **says([9]))
        generate(model, inputs_embeds=torch.zeros(1, 5, 16), max_new_tokens=9, **says([9, 1]))

    timeline = handling(handler)
    assert endings(timeline) == [(0, 3, "length"), (1, 2, "stop")]
    assert timeline["input_tokens"] == 9


def test_bad_arguments_are_named(model):
    with pytest.raises(TypeError, match="inputs by name"):
        generate(model, PROMPT)
    with pytest.raises(ValueError, match="each of the 2 rows"):
        generate(model, [inferpulse.Request()] * 3, **PADDED)


class Digits:
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


@pytest.fixture
def streaming(serve, model):
    """A node that generates on a thread, beside a streamer."""
    app, threads, errors = FastAPI(), [], []

    def run(request, streamer):
        try:
            generate(model, request, inputs=PROMPT, streamer=streamer, **node.options)
        except Exception as error:
            errors.append(error)

    @app.post("/ask")
    def ask():
        streamer = transformers.TextIteratorStreamer(Digits(), skip_prompt=True, timeout=30)
        threads.append(threading.Thread(target=run, args=(inferpulse.current_request(), streamer)))
        threads[-1].start()
        return StreamingResponse(streamer)

    node = serve(app, inference_paths=["/ask"])
    node.threads, node.errors, node.steps = threads, errors, []
    model.register_forward_hook(lambda *_: node.steps.append(None))
    return node


def test_beside_a_streamer_the_ending_is_known_before_the_response_ends(streaming):
    streaming.options = {"max_new_tokens": 9, **says([7, 8, 1])}
    response = streaming.post("/ask")
    timeline = streaming.ended(response)
    assert (response.text, endings(timeline)) == ("7 8 1 ", [(0, 3, "stop")])
    assert {event["source"] for event in events_of(timeline, "generation_completed")} == {"engine"}


def test_it_stops_when_the_client_has_left(streaming, model):
    may_go_on = threading.Event()

    def hold_fifth_step(*_):
        assert len(streaming.steps) < 5 or may_go_on.wait(30)

    model.register_forward_hook(hold_fifth_step)
    streaming.options = {"max_new_tokens": 4000, **says([9])}
    connection = streaming.send_raw("leaver", "/ask")
    wait_until(lambda: len(streaming.steps) == 5)
    connection.close()
    assert "generation_cancelled" in kinds(streaming.ended("leaver"))
    may_go_on.set()
    streaming.threads[0].join(30)
    assert len(streaming.steps) == 5


def test_an_oom_in_the_thread_is_reported_raised_and_ends_the_stream(streaming, model):
    def fail_third_step(*_):
        if len(streaming.steps) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    model.register_forward_hook(fail_third_step)
    streaming.options = {"max_new_tokens": 9, **says([9])}
    response = streaming.post("/ask")
    timeline = streaming.ended(response)
    assert (response.text, ending(timeline)) == ("9 9 ", ("failed", "out_of_memory"))
    assert data_of(timeline, "generation_failed")["output_tokens"] == 2
    streaming.events.wait_for("out_of_memory_condition", requested_bytes=2 * 2**30)
    assert isinstance(wait_until(lambda: streaming.errors)[0], torch.OutOfMemoryError)


def test_an_oom_in_the_handler_is_reported_once(handling, model):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    model.register_forward_hook(fail)
    timeline = handling(lambda request: generate(model, inputs=PROMPT, max_new_tokens=1))
    assert ending(timeline) == ("failed", "out_of_memory")
    assert "prefill_failed" in kinds(timeline)
    handling.node.events.wait_for("request_failed")
    assert len(handling.node.events.of("out_of_memory_condition")) == 1


def test_a_handler_that_catches_an_oom_and_tries_again_has_not_failed(handling, model):
    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def handler(request):
        with pytest.raises(torch.OutOfMemoryError):
            generate(model, inputs=PROMPT, max_new_tokens=3)
        return generate(model, inputs=PROMPT, max_new_tokens=3, **says([9])).tolist()

    hook = model.register_forward_hook(fail)
    timeline = handling(handler)
    assert ending(timeline) == ("completed", "length")
    assert (timeline["input_tokens"], timeline["output_tokens"]) == (4, 3)
    assert len(handling.node.events.of("out_of_memory_condition")) == 1


def test_in_a_batch_of_requests_only_the_row_whose_client_left_stops(serve, model):
    app, handles, done = FastAPI(), [], threading.Event()
    app.post("/ask")(lambda: handles.append(inferpulse.current_request()) or done.wait(30))
    node = serve(app, inference_paths=["/ask"])
    leaver = node.send_raw("leaver", "/ask")
    wait_until(lambda: handles)
    node.send_raw("stayer", "/ask")
    wait_until(lambda: len(handles) == 2)
    leaver.close()
    node.ended("leaver")
    output = generate(model, handles, **PADDED, max_new_tokens=3, **says([9]))
    done.set()
    assert output[:, 4:].tolist() == [[9, 0, 0], [9, 9, 9]]
    stayer = node.ended("stayer")
    assert (stayer["input_tokens"], endings(stayer)) == (2, [(0, 3, "length")])
