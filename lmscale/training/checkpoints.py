"""Orbax checkpoints. They hold whole arrays under the parameter tree's names, so any mesh can read them."""

from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from flax import linen as nn
from jax.sharding import Mesh, SingleDeviceSharding
from orbax.checkpoint import v1 as ocp

from lmscale import results
from lmscale.errors import UserError
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import abstract_params
from lmscale.models.weights import Weights
from lmscale.parallel.sharding import shardings_of
from lmscale.training.step import TrainState


def saved_steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints. Looking changes nothing, so it is safe beside a run that is saving."""
    if not folder.exists():
        return []
    # A damaged one must count, or its run would silently start over. On a disk Orbax gives a folder its
    # number once it is complete; in a bucket it adds a file.
    numbered = [path for path in folder.iterdir() if path.name.isdigit()]
    in_bucket = "://" in str(folder)
    return sorted(
        int(path.name) for path in numbered if not in_bucket or (path / "commit_success.txt").exists()
    )


class Saver:
    """Writes in the background. An older checkpoint goes only once a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        self._checkpointer = ocp.training.Checkpointer(
            _absolute(folder),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )
        self._writing: Any = None

    def save(self, step: int, state: TrainState, identity: str) -> None:
        """`identity` names these weights, for the caches of their scores."""
        self.wait()
        latest = self._checkpointer.latest
        if latest is None or latest.step < step:
            self._writing = self._checkpointer.save_checkpointables_async(
                step, _parts(state), force=True, custom_metadata={"weights": identity}
            )

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
            self._checkpointer.wait()
        except Exception as error:  # Orbax passes on whatever its storage layer raised.
            raise OSError(
                f"Could not write a checkpoint in {self._folder}; earlier ones are intact: {error}"
            ) from error

    def close(self) -> None:
        self.wait()
        self._checkpointer.close()


def checksum(params: Any) -> int:
    """Of the weights' bits, in whole numbers, so that it is the same on any mesh."""
    return int(_sum_of_bits(params))


@jax.jit
def _sum_of_bits(params: Any) -> jax.Array:
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(params)]).sum()


def _absolute(path: epath.Path) -> epath.Path:
    return path if path.is_absolute() else path.resolve()


def _parts(state: TrainState) -> dict[str, Any]:
    """The weights lie apart, so that scoring reads nothing else. The rest is flat: optax's classes may change."""
    rest = state._replace(variables=state.variables._replace(params=None))
    named = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(rest)
    }
    return {
        "params": state.variables.params,
        "training": {name.replace("/", "-"): x for name, x in named.items()},
    }


def restore_state(checkpoint: epath.Path, abstract: TrainState) -> TrainState:
    wanted = _parts(abstract)
    loaded = _load(checkpoint, wanted)
    rest = abstract._replace(variables=abstract.variables._replace(params=None))
    state = jax.tree.unflatten(
        jax.tree.structure(rest), [loaded["training"][name] for name in wanted["training"]]
    )
    return state._replace(variables=state.variables._replace(params=loaded["params"]))


def restore_params(checkpoint: epath.Path, model: ModelSettings, mesh: Mesh | None = None) -> Any:
    boxed = abstract_params(model)
    shapes = nn.unbox(boxed)
    one_device = SingleDeviceSharding(jax.local_devices()[0])
    shardings = jax.tree.map(lambda _: one_device, shapes) if mesh is None else shardings_of(boxed, mesh)
    wanted = jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, shardings
    )
    return _load(checkpoint, {"params": wanted})["params"]


def _load(checkpoint: epath.Path, wanted: dict[str, Any]) -> dict[str, Any]:
    checkpoint = _absolute(checkpoint)
    try:
        stored = ocp.checkpointables_metadata(checkpoint).metadata
        _require_same_shapes(checkpoint, {name: stored[name] for name in wanted}, wanted)
        return ocp.load_checkpointables(checkpoint, wanted)
    except UserError:
        raise
    except Exception as error:  # Orbax passes on whatever its storage layer raised.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        # Hosts carry on after a UserError, which all of them meet. This may be one host's alone.
        raise (UserError if jax.process_count() == 1 else OSError)(
            f"The checkpoint {checkpoint} cannot be read ({cause}). If it is damaged, move it away: "
            "training then resumes from the one before, or from the start."
        ) from error


def _require_same_shapes(checkpoint: epath.Path, stored: Any, wanted: Any) -> None:
    has, needs = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): x.shape
            for path, x in jax.tree.leaves_with_path(tree)
        }
        for tree in (stored, wanted)
    )
    differences = [
        f"{name} is {has.get(name, 'absent')} there and {needs.get(name, 'absent')} here"
        for name in sorted(has | needs)
        if has.get(name) != needs.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
        raise UserError(f"{checkpoint} holds another model: {'; '.join(differences[:6])}{more}.")


def load_run(folder: epath.Path, mesh: Mesh | None = None) -> Weights:
    """The latest weights of one of our runs."""
    config = results.read_versioned(folder / "config.json")
    steps = saved_steps(folder / "checkpoints")
    if not steps:
        raise UserError(f"{folder} has no checkpoint yet.")
    checkpoint = folder / "checkpoints" / str(steps[-1])
    model = ModelSettings(**config["settings"]["model"])
    params = restore_params(checkpoint, model, mesh)
    identity = ocp.checkpointables_metadata(_absolute(checkpoint)).custom_metadata["weights"]
    return Weights(
        model, params, config["tokenizer_size"], config["settings"]["train"]["precision"], identity
    )
