"""A batching engine of a user's own, which a test runs step by step on a manual clock."""

import asyncio
import itertools
from dataclasses import dataclass

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import inferpulse
from tests.support.step_times import card
from tests.support.waiting import wait_until

COMPLETION = {"choices": [{"index": 0, "text": "word", "finish_reason": "length"}]}


@dataclass(eq=False)
class Job:
    id: str
    request: inferpulse.Request
    prompt: int
    output: int
    respond: object
    connection: object = None
    computed: int = 0
    # The time of the steps that its prompt was in, less what they would have taken without it.
    added_s: float = 0.0

    @property
    def in_prefill(self):
        return self.computed < self.prompt


class OwnEngine:
    def __init__(self, serve, clock, *, timing=card, slots=64, budget=8192, **settings):
        self.clock, self.timing, self.slots, self.budget = clock, timing, slots, budget
        self.running, self.waiting, self.busy_s, self.kv_usage = [], [], 0.0, 0.1
        self._arrived, self._numbers = {}, itertools.count()
        app = FastAPI()
        app.post("/v1/completions")(self._complete)
        self.node = serve(app, clock=clock, **{"tenant_from": "header:x-team", **settings})
        self.node.pulse.engine.describe("own", batch_slots=slots)

    async def _complete(self, http: Request):
        body, done, loop = await http.json(), asyncio.Event(), asyncio.get_running_loop()
        request = inferpulse.current_request()
        request.queued()
        respond = lambda: loop.call_soon_threadsafe(done.set)  # noqa: E731
        job = Job(request.id, request, body["prompt"], body["output"], respond)
        self._arrived[http.headers["x-request-id"]] = job
        await done.wait()
        return JSONResponse(COMPLETION)

    def send(self, prompt=20, output=10_000, tenant=None, name=None):
        name, headers = name or f"job-{next(self._numbers)}", tenant and {"x-team": tenant}
        body = {"prompt": prompt, "output": output}
        connection = self.node.send_raw(name, "/v1/completions", headers, **body)
        job = wait_until(lambda: self._arrived.get(name))
        job.connection = connection
        self.waiting.append(job)
        return job

    def leave(self, job):
        job.connection.close()
        wait_until(lambda: job.request.cancelled)
        job.respond()

    def step(self, times=1, *, extra_s=0.0, slowed=1.0, reported=True):
        for _ in range(times):
            batch = self._schedule()
            rows = [(tokens, job.computed, job.in_prefill) for job, tokens in batch]
            seconds = self.timing(rows) * slowed + extra_s
            for (job, _), row in zip(batch, rows, strict=True):
                if job.in_prefill and len(rows) > 1:
                    job.added_s += self.timing(rows) - self.timing(
                        [r for r in rows if r is not row]
                    )
            self.clock.advance(seconds)
            self.busy_s += seconds
            self.node.pulse.engine.step(
                running=len(self.running),
                waiting=len(self.waiting),
                kv_usage=self.kv_usage,
                batch=[(job.request, n, job.computed) for job, n in batch] if reported else [7],
            )
            self._deliver(batch)

    def run_until_done(self, *jobs):
        while any(job in self.running + self.waiting for job in jobs):
            self.step()

    def finish(self):
        """Ends every request with its next token."""
        jobs = self.running + self.waiting
        for job in jobs:
            job.output = 1
        self.run_until_done(*jobs)

    def timeline(self, job):
        return self.node.timeline(job.id)

    def _schedule(self):
        self.running = [job for job in self.running if not job.request.cancelled]
        self.waiting = [job for job in self.waiting if not job.request.cancelled]
        batch, left = [], self.budget
        for job in self.running + self.waiting:
            has_room = len(self.running) < self.slots and self.kv_usage < 0.95
            if not left or not (job in self.running or has_room):
                break
            if job in self.waiting:
                self.waiting.remove(job)
                self.running.append(job)
                job.request.prefill_started(job.prompt)
            batch.append((job, min(max(job.prompt - job.computed, 1), left)))
            left -= batch[-1][1]
        return batch

    def _deliver(self, batch):
        for job, tokens in batch:
            job.computed += tokens
            if not job.in_prefill:
                job.request.tokens()
            if job.computed - job.prompt + 1 >= job.output:
                job.request.finished("length")
                self.running.remove(job)
                job.respond()
                self.node.events.wait_for("request_completed", job.id)
