"""Wall time on all cores: python -m experiments.job_speed.targets start, or tokenize TEXT"""

import argparse
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import psutil

from experiments.job_speed import inputs, jobs
from lmscale.data.tokenizer import CORES, SentencePieceTokenizer, load_tokenizer


def until(reached: Callable[[], bool], arguments: Sequence[str], scratch: pathlib.Path) -> tuple[float, int]:
    """Seconds until the command gets there, and the most memory that its processes held together."""
    shutil.rmtree(scratch / "run", ignore_errors=True)
    command = [sys.executable, "-m", "lmscale", f"--workdir={scratch / 'run'}", *arguments]
    started, peak = time.monotonic(), 0
    with psutil.Popen(
        command, env=os.environ | {"LMSCALE_CACHE": str(scratch)}, stdout=subprocess.DEVNULL
    ) as job:
        try:
            while not reached():
                if job.poll() is not None:
                    sys.exit(f"It ended too early: {' '.join(command)}")
                peak = max(peak, sum(p.memory_info().rss for p in [job, *job.children(recursive=True)]))
                time.sleep(0.1)
            return time.monotonic() - started, peak
        finally:
            if job.poll() is None:
                job.kill()


def start(scratch: pathlib.Path) -> None:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "lmscale", "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"--help: {time.monotonic() - started:.2f} s")

    def has_stepped() -> bool:
        return any(path.stat().st_size for path in scratch.glob("run/*/metrics.jsonl"))

    for caches in ("empty", "filled"):
        seconds, _ = until(has_stepped, ["--config=quickstart.py"], scratch)
        print(f"The quickstart's first step, with {caches} caches: {seconds:.1f} s")


def tokenize(corpus: pathlib.Path, megabytes: int, name: str, scratch: pathlib.Path) -> None:
    """Everything counts against lmscale: starting, both passes, training the tokenizer and writing."""
    command = jobs.training(data__source=corpus, data__tokenizer=name, data__vocab_size=32000)

    def manifests() -> list[pathlib.Path]:
        return [path for path in scratch.glob("corpora/*/corpus.json") if not path.parent.suffix]

    seconds, peak = until(lambda: bool(manifests()), command, scratch)
    tokenizer = load_tokenizer(manifests()[0].parent)
    with corpus.open() as lines:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, 0, None, 10)]
    started = time.monotonic()
    for first in range(0, len(texts), 2000):
        batch = texts[first : first + 2000]
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer._model.encode(batch, return_type="numpy", num_threads=CORES)
        else:
            tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
    alone = len("".join(texts).encode()) / 1e6 / (time.monotonic() - started)
    rate = megabytes / seconds
    print(f"{megabytes} MB in {seconds:.0f} s and {peak / 1e6:.0f} MB of memory: {rate:.2f} MB/s.")
    print(f"The library alone, on every tenth document: {alone:.2f} MB/s. Ratio: {rate / alone:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    targets = parser.add_subparsers(dest="target", required=True)
    targets.add_parser("start")
    tokenizing = targets.add_parser("tokenize")
    tokenizing.add_argument("text", type=pathlib.Path, help="English text to build the corpus from")
    tokenizing.add_argument("--megabytes", type=int, default=1000)
    tokenizing.add_argument("--tokenizer", default="sentencepiece")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = pathlib.Path(folder)
        if given.target == "start":
            start(scratch)
        else:
            inputs.write_corpus(scratch / "corpus.jsonl", given.text.read_text(), given.megabytes)
            tokenize(scratch / "corpus.jsonl", given.megabytes, given.tokenizer, scratch)


if __name__ == "__main__":
    main()
