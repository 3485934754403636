"""How a cluster is declared. Kept apart from `hosts` so that reading flags imports no JAX."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.errors import UserError


@dataclass(frozen=True)
class ClusterSettings:
    cluster: Annotated[Literal["tpu", "slurm"] | None, "Find the other hosts from this environment."] = None
    coordinator: Annotated[str | None, "Or name the first host: ADDRESS:PORT, the same on all."] = None
    processes: Annotated[int | None, "With --coordinator: how many processes there are."] = None
    process_id: Annotated[int | None, "With --coordinator: which one this is, from 0."] = None
    stall_timeout: Annotated[float, "Seconds that a host waits for the others before it gives up."] = 3600.0

    def __post_init__(self) -> None:
        explicit = (self.coordinator, self.processes, self.process_id)
        if None in explicit and explicit != (None, None, None):
            raise UserError("--coordinator, --processes and --process_id go together: give all three.")
        if self.coordinator and self.cluster:
            raise UserError("Give --cluster or --coordinator, not both.")
        if self.processes is not None and self.process_id not in range(self.processes):
            raise UserError(f"--process_id must be from 0 to {self.processes - 1}, not {self.process_id}.")

    @property
    def declared(self) -> bool:
        return bool(self.cluster or self.coordinator)
