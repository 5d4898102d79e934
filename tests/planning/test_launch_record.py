"""A run's flags and variables are recorded, and no secret among them."""

import pytest

from inferpulse.engines.launch_record import record_launch


def recorded(monkeypatch, *words, **resolved):
    monkeypatch.setattr("sys.argv", ["vllm", "serve", *words])
    return record_launch(resolved)


@pytest.mark.parametrize("secret", ["hunter2", "8675309"])
def test_no_secret_is_kept(monkeypatch, secret):
    for name in ("VLLM_API_KEY", "HF_TOKEN", "SGLANG_AUTH", "VLLM_X_TOKEN", "AWS_REGION"):
        monkeypatch.setenv(name, secret)
    monkeypatch.setenv("VLLM_SOMETHING_NEW", f"word{secret}")
    launch = recorded(
        monkeypatch,
        *(secret, "--api-key", "a", secret, f"--hf_token={secret}", "--watermark-key-b", secret),
        *("--ssl-keyfile-password", secret, "-k", secret, "--unheard-of", f"word{secret}"),
        *("--model", f"https://me:{secret}@hub/model", "--otlp-traces-endpoint", f"h?{secret}"),
        *("--additional-config", f'{{"s3": {{"secret": {secret!r}, "a": ["{secret}"]}}}}'),
        *("--kv-transfer-config", f'{{"extra": {{"access_key": "{secret}", "b": "{secret}"}}}}'),
    )
    assert secret not in repr(launch)
    assert launch.flags["unheard-of"] == launch.variables["VLLM_SOMETHING_NEW"] == "(set)"


def test_what_can_change_speed_is_kept(monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASH_ATTN")
    launch = recorded(
        monkeypatch,
        *("--port", "8001", "--max_num_seqs=8", "--long-prefill-token-threshold", "512"),
        *("--no-enable-prefix-caching", "--speculative-config", '{"method": "ngram", "k": 3}'),
        *("--dtype", "auto", "--enforce-eager"),
        dtype="bfloat16",
    )
    assert launch.flags == {
        "max-num-seqs": 8,
        "long-prefill-token-threshold": 512,
        "enable-prefix-caching": False,
        "speculative-config.method": "ngram",
        "speculative-config.k": 3,
        "dtype": "bfloat16",
        "enforce-eager": True,
    }
    assert launch.variables["VLLM_ATTENTION_BACKEND"] == "FLASH_ATTN"
