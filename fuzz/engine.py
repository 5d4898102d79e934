"""Runs one target under atheris, which ends the process: `TARGET FOLDER [libFuzzer's flags]`."""

import importlib
import random
import re
import sys
from pathlib import Path

import atheris

from fuzz.mutation import edit_json, repeat_line
from fuzz.targets import HEADER_BYTES

_ROOT = Path(__file__).parents[1]
_PARSERS = (
    "inferpulse.server.wire",
    "inferpulse.companion.store.journal_reader",
    "inferpulse.companion.store.saved_files",
    "inferpulse.companion.store.incident_files",
    "inferpulse.companion.store.history",
    "inferpulse.config",
    "inferpulse.server.admission.callers",
    "inferpulse.server.admission.gateway",
    "inferpulse.server.admission.request_policy",
    "inferpulse.common.diagnosis",
    "inferpulse.companion.export.prometheus.openmetrics",
    "inferpulse.schema.text",
    "inferpulse.server.handles",
    "inferpulse.server.requests",
    "inferpulse.companion.analysis.requests.transitions.engine",
    "inferpulse.server.http.send_wrapper",
    "inferpulse.engines.bindings",
    "inferpulse.engines.receiver",
    "inferpulse.engines.sglang",
    "inferpulse.companion.analysis.steps",
)


def main(name: str, folder: Path, flags: list[str]) -> None:
    with atheris.instrument_imports(
        include=["inferpulse", "inferpulse_app"], exclude=_excluded_modules()
    ):
        target = importlib.import_module(f"fuzz.targets.{name}")
    corpus, dictionary, seeds = folder / "corpus", folder / "tokens.dict", list(target.seeds())
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = sorted({word.decode() for word in re.findall(rb'"([\w.]{1,40})"', b"".join(seeds))})
    tokens = Path(__file__).with_name("tokens.dict").read_text()
    dictionary.write_text(tokens + "".join(f'"\\"{word}\\""\n' for word in words))

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        header, content = data[:HEADER_BYTES], data[HEADER_BYTES:]
        if rng.random() < 0.05:
            return rng.randbytes(len(header)) + content
        edit = edit_json if rng.random() < 0.8 else repeat_line
        if rng.random() < 0.7 and (edited := edit(content, words, rng)):
            return (header + edited)[:max_size]
        mutated: bytes = atheris.Mutate(data, max_size)
        return mutated

    # Looking for native leaks runs inputs twice, and needs a sanitizer, which is not loaded.
    flags = [*flags, f"-dict={dictionary}", f"-max_len={target.MAX_INPUT_BYTES}", "-detect_leaks=0"]
    atheris.Setup([name, *flags, str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


def _excluded_modules() -> list[str]:
    """Atheris includes whole packages only, and instrumenting all of the library is slow."""
    library = _ROOT / "middleware"
    names = (
        ".".join(path.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
        for path in library.rglob("*.py")
    )
    return [name for name in names if not name.startswith(_PARSERS)]


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
