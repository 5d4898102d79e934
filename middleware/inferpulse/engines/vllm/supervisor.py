"""vLLM's supervisor of data-parallel ranks, under which inferpulse cannot run."""

import logging
import multiprocessing
import signal

REFUSAL = (
    "--data-parallel-multi-port-external-lb stops every rank at the first 503 from /health, "
    "which inferpulse gives during a drain, a sleep or a stall. "
    "Leave it out, and start each rank by itself with --data-parallel-rank."
)


def refuse_if_supervised() -> None:
    """For plain `vllm serve`. A rank's arguments no longer have the flag, but its name tells."""
    if multiprocessing.current_process().name.startswith("APIServer_DPRank_"):
        logging.getLogger("inferpulse").error("inferpulse is stopping this server: %s", REFUSAL)
        signal.raise_signal(signal.SIGINT)
