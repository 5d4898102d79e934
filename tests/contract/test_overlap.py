"""A device that computes beside its scheduler, and holds it while a prompt is launched."""

import msgspec
import pytest

from inferpulse.schema.runs import RunsAnswer
from inferpulse_app.planning.variant import Variant
from inferpulse_app.simulation.clock import EventClock
from inferpulse_app.simulation.engine import SimulatedEngine
from inferpulse_app.simulation.job import Ask, Job
from tests.admission.loads import blocks
from tests.support.client import lost
from tests.support.interference import Call, streaming
from tests.support.step_times import card

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
# A busy machine can make a real pause in any one try.
TRIES = 4


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPTED_OVERLAP", "1")
        server = engine.launch(tmp_path_factory.mktemp(engine.name))
    with server:
        server.start()  # the model first learns these steps with no hold
        for _ in range(3):
            send_two(server)
            pause_beside_one(server)
        with server.worker.told("launch_hold", 0.9):
            yield server


def send_two(server):
    """What the second was charged, if its first chunk shared a step with the other's last."""
    first = Call(server, "batch", 16_000, 1)
    server.reached(first.name, "request_queued")
    second = Call(server, "batch", 8000, 1)
    charged_s = second.ended()["gpu_seconds"]
    steps = first.true_steps(server.worker)[-1], second.true_steps(server.worker)[0]
    return charged_s if steps[0] == steps[1] else 0


def pause_beside_one(server):
    (stream,) = streaming(server, 1)
    Call(server, "batch", 28_000, 1).ended()
    timeline = stream.wait_for_tokens(5).leave()
    return lost(timeline, "engine_pause")


def test_a_prompt_that_follows_another_at_once_does_not_go_free(server):
    assert any(send_two(server) > 0.7 * card([(8000, 0, True)]) for _ in range(TRIES))


def test_a_prompts_chunks_make_no_pause(server):
    assert any(pause_beside_one(server) < 0.1 for _ in range(TRIES))


@pytest.mark.python_front_end
def test_the_simulated_engine_takes_the_same_steps(server):
    """Prompts are cut by the step's budget, and wait first for a slot and then for KV room."""
    sizes = [(300, 150), (9000, 120), (5000, 60), (40, 20), (12_000, 90), (2000, 45), (700, 55)]
    sizes += [(11_000, 10), (8500, 30)]
    known, calls = len(server.worker.true_steps()), []
    with server.worker.frozen():
        for size, output in sizes:
            calls.append(Call(server, "batch", size, output))
            server.reached(calls[-1].name, "request_queued" if calls[1:] else "prefill_started")
    for call in calls:
        call.ended()
    real = []
    for step in server.worker.true_steps()[known:]:
        prompts = [tokens for tokens, _, is_prompt in step.rows.values() if is_prompt]
        real.append((sum(prompts), len(prompts), len(step.rows) - len(prompts)))

    (run,) = msgspec.json.decode(server.admin.get("/pulse/runs").content, type=RunsAnswer).runs
    shape, clock, simulated = Variant.recorded(run.setup, 1).shape, EventClock(), []

    def note(work, decoding, _, repeats):
        step = work.tokens - decoding.tokens, work.prefills, decoding.sequences
        simulated.extend([step] * repeats)

    engine = SimulatedEngine(shape, clock, card, note, lambda job: None)
    for number, (size, output) in enumerate(sizes):
        engine.add(Job(Ask("batch", blocks(number, size), output, output), 0))
    clock.run()
    assert [step for step in simulated if step[0]] == [step for step in real if step[0]]
    assert len(simulated) == pytest.approx(len(real), abs=3)
