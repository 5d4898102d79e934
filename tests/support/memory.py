import gc
import multiprocessing
import tracemalloc


def peak_memory(work):
    """Measured in a fork. tracemalloc counts every thread's allocations, and the threads of
    earlier tests' nodes still run in this process."""
    context = multiprocessing.get_context("fork")
    peak = context.Value("q", 0)

    def measure():
        gc.collect()
        tracemalloc.start()
        work()
        peak.value = tracemalloc.get_traced_memory()[1]

    child = context.Process(target=measure)
    child.start()
    child.join()
    assert child.exitcode == 0
    return peak.value
