"""`python -m soak [REQUESTS]`. Exits with 1 if any check fails."""

import sys
import tempfile
from pathlib import Path

from soak.run import soak

words = [word.replace(",", "") for word in sys.argv[1:]] or ["100000"]
if len(words) > 1 or not words[0].isdigit() or not 1 <= int(words[0]) <= 1_000_000:
    sys.exit("Give one number of requests, from 1 to 1,000,000.")
with tempfile.TemporaryDirectory() as folder:
    problems = soak(int(words[0]), Path(folder))
print(*problems[:20], f"{len(problems)} problems", sep="\n")
sys.exit(bool(problems))
