"""`inferpulse`, with the packages that `vllm serve --grpc` needs.

They are kept out of the environment: one is a plugin of vLLM's, which makes `auto` choose Python.
"""

import sys
from pathlib import Path

GRPC_PACKAGES = str(Path(__file__).parents[2] / ".tools/grpc")

if __name__ == "__main__":
    from inferpulse_app.cli import main

    sys.path.append(GRPC_PACKAGES)
    main()
