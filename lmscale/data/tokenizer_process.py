"""A Hugging Face tokenizer in processes of its own.

Training on a CPU wants one malloc arena for the whole process. This library's threads would queue for it, and be
slower together than one alone.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from lmscale import runtime
from lmscale.data.tokenizer import CORES, HubTokenizer, Tokenizer
from lmscale.errors import UserError

WORTH_CHARS = 2_000_000  # less is tokenized here, in the time that the processes would take to start


@contextlib.contextmanager
def on_all_cores(tokenizer: Tokenizer, callers: int) -> Iterator[Tokenizer]:
    """The same tokenizer, for that many threads to encode a corpus with."""
    if not (isinstance(tokenizer, HubTokenizer) and CORES > 1 and runtime.holds_back_tokenizers()):
        yield tokenizer
        return
    with contextlib.ExitStack() as processes:
        yield _Delegating(tokenizer, callers, processes)


class _Delegating(HubTokenizer):
    def __init__(self, tokenizer: HubTokenizer, callers: int, processes: contextlib.ExitStack) -> None:
        super().__init__(tokenizer.backend, tokenizer.end_id, tokenizer.specials)
        self._processes, self._chars = processes, 0
        self._idle: queue.SimpleQueue[subprocess.Popen | None] = queue.SimpleQueue()
        for _ in range(callers):
            self._idle.put(None)

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._call("encode_documents", texts)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._call("encode_with_offsets", texts)

    def _call(self, method: str, texts: Sequence[str]) -> Any:
        self._chars += sum(map(len, texts))
        if self._chars < WORTH_CHARS:
            return getattr(super(), method)(texts)
        process = self._idle.get()
        try:
            process = process or self._start()
            _send(process.stdin, (method, list(map(str, texts))))
            return pickle.load(process.stdout)  # type: ignore[arg-type]
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                "The tokenizer's process ended, perhaps for lack of memory. Try again."
            ) from error
        finally:
            self._idle.put(process)

    def _start(self) -> subprocess.Popen:
        # In a session of its own it misses Ctrl-C, and ends when its input does, however this process ends.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=runtime.untuned_environment()
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self._processes.callback(process.communicate)
        _send(process.stdin, self.backend.to_str())
        return process


def _send(pipe: Any, value: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        tokenizer = HubTokenizer(tokenizers.Tokenizer.from_str(pickle.load(sys.stdin.buffer)), None)
        while True:
            method, texts = pickle.load(sys.stdin.buffer)
            _send(sys.stdout.buffer, getattr(tokenizer, method)(texts))


if __name__ == "__main__":
    _serve()
