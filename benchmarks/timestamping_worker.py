"""The scripted worker, which also notes when the scheduler first takes each request.

An event's own timestamp is corrected for its age, so it would hide the transport delay.
"""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from tests.support.scripted_worker import ScriptedWorker


class TimestampingWorker(ScriptedWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        schedule = Scheduler.schedule
        stamps = open("scheduled", "w", buffering=1)  # noqa: SIM115 - for the life of the process

        def stamped(*args: Any, **kwargs: Any) -> Any:
            output = schedule(*args, **kwargs)
            for new in output.scheduled_new_reqs:
                print(new.req_id.split("-")[1], time.monotonic(), file=stamps)
            return output

        Scheduler.schedule = stamped
