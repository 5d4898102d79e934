"""The `uvicorn` command, with a supervisor that notices a worker's death during a health check.

Uvicorn's supervisor keeps the worker's end of their pipe open. So if a worker dies with a ping
unanswered, no end of file comes, and it is replaced only after `--timeout-worker-healthcheck`.
The tests set that to minutes, because they freeze workers.
"""

import uvicorn
from uvicorn.supervisors.multiprocess import Process

_start = Process.start


def start_and_close_the_workers_end(worker):
    _start(worker)
    worker.child_conn.close()


if __name__ == "__main__":
    Process.start = start_and_close_the_workers_end
    uvicorn.main()
