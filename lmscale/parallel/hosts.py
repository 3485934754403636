"""Many hosts running one program: start-up, agreeing on decisions, and noticing a host that has stalled."""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmscale import files
from lmscale.errors import Stopped, UserError
from lmscale.parallel.cluster import ClusterSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")

_WEEK_MS = 7 * 24 * 3600 * 1000
_decisions = itertools.count()
_activity: tuple[str, float] = ("start-up", float("inf"))


@contextlib.contextmanager
def joined(cluster: ClusterSettings) -> Iterator[None]:
    """Starts JAX's distributed runtime. Only a command that declares a cluster gets here."""
    # Its handler would swallow SIGTERM; ours also covers Ctrl-C and single hosts.
    jax.config.update("jax_enable_preemption_service", False)
    if cluster.coordinator:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=cluster.coordinator,
        )
    else:
        jax.distributed.initialize(cluster_detection_method="slurm" if cluster.cluster == "slurm" else None)
    threading.Thread(target=_watch, args=(cluster.stall_timeout,), daemon=True).start()
    if not is_primary():
        logging.getLogger("lmscale").setLevel(logging.WARNING)
    try:
        yield
    except (UserError, Stopped):
        # Hosts meet these together, and the others wait while the primary finishes writing.
        doing("the end of the command")
        raise
    except Exception:
        # The others cannot know, so JAX's farewell at exit would wait for hosts that are waiting for this one.
        traceback.print_exc()
        os._exit(1)
    from_primary(lambda: None)


def is_primary() -> bool:
    """Whether this is the host that writes results."""
    return jax.process_index() == 0


def from_primary(decide: Callable[[], T]) -> T:
    """Runs `decide` on one host and gives every host its JSON-able result, or its UserError."""
    if jax.process_count() == 1:
        return decide()
    # The key-value store waits as long as we like, where a collective would time out.
    from jax._src.distributed import global_state

    store: Any = global_state.client
    key = f"lmscale/decision/{next(_decisions)}"
    place = _activity[0]
    doing(place, may_take_long=True)
    if is_primary():
        try:
            outcome: dict[str, Any] = {"result": decide()}
        except UserError as error:
            outcome = {"error": str(error)}
        store.key_value_set(key, json.dumps(outcome))
    outcome = json.loads(store.blocking_key_value_get(key, _WEEK_MS))
    doing(place)
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def require_shared(folder: epath.Path) -> None:
    """Hosts that saw different files would take different steps, and wait for each other for ever."""

    def leave_marker() -> str:
        files.write_atomically(marker := folder / f".{uuid.uuid4().hex}.marker", "")
        return marker.name

    marker = folder / from_primary(leave_marker)
    seen = multihost_utils.process_allgather(np.int32(marker.exists()))
    from_primary(marker.unlink)
    if not seen.all():
        raise UserError(
            f"Host {seen.argmin()} does not see {folder}. Give a --workdir on a shared disk or gs://."
        )


def highest(value: int, mesh: Mesh) -> Any:
    """The highest `value` of any host. It is computed behind the queued steps; `int()` waits for it."""
    if jax.process_count() == 1:
        return value
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    values = jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.full(1, value, np.int32))
    with jax.set_mesh(mesh):
        return values.max()


def doing(what: str, *, may_take_long: bool = False) -> None:
    """Tells the watchdog that this host has moved on, and what to say if it gets no further."""
    global _activity
    _activity = (what, float("inf") if may_take_long else time.monotonic())


def _watch(timeout: float) -> None:
    warned = None
    while True:
        time.sleep(1)
        what, since = activity = _activity
        waited = time.monotonic() - since
        if waited > timeout:
            logger.error(
                "Host %d gave up after %d s at %s: another host has stalled. Repeat the command to resume.",
                *(jax.process_index(), waited, what),
            )
            os._exit(1)  # The main thread is stuck inside a collective, which no exception can reach.
        # Said early too, because JAX aborts the process itself once a host has missed 100 s of heartbeats.
        if waited > 60 and warned != activity:
            logger.warning("Host %d has spent a minute at %s.", jax.process_index(), what)
            warned = activity
