"""What the command line hands to a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from etils import epath

from lmscale.jobs.configuring.fields import build, flatten

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    config: Mapping[str, Any]  # what the config file returned, without `job` and `name`
    workdir: epath.Path
    overrides: Mapping[str, Any] = field(default_factory=dict)  # --config.a.b=value, by dotted name
    command: str = ""
    workdir_is_default: bool = False
    only: tuple[str, ...] = ()  # the runs of a sweep that this process is to do; all if empty
    profile: bool = False

    @property
    def is_trial(self) -> bool:
        """A config with a `trial` section is cut down to it until it is given text to train on."""
        given = {**flatten(self.config), **self.overrides}
        return "trial" in self.config and not (given.get("data.source") or given.get("sweep.data.source"))

    def in_folder(self, workdir: epath.Path) -> "Request":
        return replace(self, workdir=workdir)

    def settings(self, cls: type[T]) -> T:
        return build(cls, {**flatten(self.config), **self.overrides})
