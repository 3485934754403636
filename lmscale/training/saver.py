"""Writing checkpoints, so that whenever the process or its machine stops, a whole one is there."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath
from orbax.checkpoint import v1 as ocp

from lmscale import files
from lmscale.parallel import hosts
from lmscale.training import checkpoints
from lmscale.training.orbax_errors import cause_of, silence_orbax
from lmscale.training.step import TrainState

# Orbax would give up after 20 minutes, in which one host may not get a large model into a bucket.
TIMEOUT_SECONDS = 4 * 3600


class Saver:
    """Writes in the background. An older checkpoint goes only once a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder, self._keep = checkpoints.absolute(folder), keep
        silence_orbax()
        context = ocp.Context()
        # Weights hardly compress, and trying would hold another copy of them in memory.
        context.array.saving.use_compression = False
        # Sharing out an array among its replicas compiles a program for each of them.
        context.array.saving.min_slice_bytes_for_replica_parallel = 2**24
        context.asynchronous.timeout_secs = TIMEOUT_SECONDS
        # If that failed in the background, the writers would wait for their folders until the timeout.
        context.asynchronous.create_directories_asynchronously = False
        with self._explaining():
            self._latest = hosts.from_primary(lambda: max(checkpoints.saved_steps(self._folder), default=0))
            self._checkpointer = ocp.training.Checkpointer(
                self._folder,
                context=context,
                preservation_policy=ocp.training.preservation_policies.PreserveAll(),
                cleanup_tmp_directories=True,
            )
        self._pool = ThreadPoolExecutor(1, "lmscale-checkpoint")
        self._writing: Future[None] | None = None

    def save(self, step: int, state: TrainState, metadata: dict[str, Any]) -> None:
        if step > self._latest:
            self._start(step, checkpoints.parts_of(state), metadata)

    def save_weights(self, params: Any, metadata: dict[str, Any]) -> None:
        """As the next in a series of its own, which a resumed run can add to at any step."""
        self._start(self._latest + 1, {"params": params}, metadata)

    def check(self) -> None:
        """Raises if the save in the background has failed. It does not wait."""
        if self._writing and self._writing.done():
            self._wait()

    def close(self) -> None:
        with self._pool:
            self._wait()
            with self._explaining():  # It raises a save's failure once more.
                self._checkpointer.close()

    def _start(self, number: int, parts: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._wait()
        metadata = metadata | {"checksums": {name: checkpoints.checksum(x) for name, x in parts.items()}}
        with self._explaining():
            response = self._checkpointer.save_checkpointables_async(
                number, parts, force=True, custom_metadata=metadata
            )
        self._writing, self._latest = self._pool.submit(self._finish, response), number

    def _finish(self, response: Any) -> None:
        with self._explaining():
            response.result()
            if hosts.is_primary():
                self._retire_old()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _retire_old(self) -> None:
        """Orbax's own retention syncs no metadata first, and deletes in place."""
        numbers = checkpoints.saved_steps(self._folder)
        if numbers and not files.is_remote(self._folder):
            for parent, _, names in os.walk(self._folder / str(numbers[-1])):
                for name in names:
                    files.sync(os.path.join(parent, name))
        for old in (self._folder / str(number) for number in numbers[: -self._keep]):
            # First it stops counting as complete. What a kill leaves of it then goes as any unfinished one.
            if files.is_remote(old):
                (old / checkpoints.COMMITTED).unlink()
            else:
                old = old.rename(old.with_name(old.name + checkpoints.UNFINISHED))
            old.rmtree()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage layer raised.
            full = next((number for number in files.NO_ROOM if os.strerror(number) in str(error)), None)
            cause = os.strerror(full) if full else cause_of(error)
            failure = OSError(
                f"Could not write a checkpoint in {self._folder} ({cause}). "
                "Earlier ones are intact: repeat the command to resume."
            )
            failure.errno = full
            raise failure from error
