"""A program that uses vLLM as a library, and ends at once."""

from vllm import LLM, SamplingParams

from tests.support.engine_server import MODEL

if __name__ == "__main__":
    worker = "tests.support.scripted_worker.ScriptedWorker"
    llm = LLM(MODEL, worker_cls=worker, enforce_eager=True, max_model_len=1024)
    llm.generate(["One", "One and two"], SamplingParams(n=2, max_tokens=5))
