"""Orbax checkpoints. They hold whole arrays under the parameter tree's names, so any mesh can read them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from orbax.checkpoint import v1 as ocp

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.models.parts import merge
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import abstract_params
from lmscale.models.weights import Weights
from lmscale.parallel.sharding import shardings_of
from lmscale.training.step import TrainState

# Parts of a trained tree that are not the model: its heads, and what only training needs, such as a generator.
BESIDE_THE_MODEL = ("heads", "aides")


def saved_steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints. Looking changes nothing, so it is safe beside a run that is saving."""
    if not folder.exists():
        return []
    # A damaged one must count, or its run would silently start over. On a disk Orbax gives a folder its
    # number once it is complete; in a bucket it adds a file.
    numbered = [path for path in folder.iterdir() if path.name.isdigit()]
    in_bucket = files.is_remote(folder)
    return sorted(
        int(path.name) for path in numbered if not in_bucket or (path / "commit_success.txt").exists()
    )


class Saver:
    """Writes in the background. An older checkpoint goes only once a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        context = ocp.Context()
        # Weights hardly compress, and trying would hold another copy of them in memory.
        context.array.saving.use_compression = False
        self._checkpointer = ocp.training.Checkpointer(
            _absolute(folder),
            context=context,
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

    def save_weights(self, params: Any, metadata: dict[str, Any]) -> None:
        """As the next in a series of its own, which a resumed run can add to at any step."""
        self.wait()
        latest = self._checkpointer.latest
        self._writing = self._checkpointer.save_checkpointables_async(
            latest.step + 1 if latest else 1, {"params": params}, force=True, custom_metadata=metadata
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
    leaves = jax.tree.leaves(params)
    on_host = sum(int(x.view(np.uint32).sum(dtype=np.uint32)) for x in leaves if isinstance(x, np.ndarray))
    on_devices = [x for x in leaves if not isinstance(x, np.ndarray)]
    return (on_host + (int(_sum_of_bits(on_devices)) if on_devices else 0)) % 2**32


@jax.jit
def _sum_of_bits(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in leaves]).sum()


def _absolute(path: epath.Path) -> epath.Path:
    return path if path.is_absolute() else path.resolve()


def _parts(state: TrainState) -> dict[str, Any]:
    """The weights lie apart, so that scoring reads nothing else. The rest is flat: optax's classes may change."""
    rest = state._replace(variables=state.variables._replace(params=None, frozen=None))
    named = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(rest)
    }
    return {
        "params": state.variables.params,
        "training": {name.replace("/", "-"): x for name, x in named.items()},
    }


def restore_state(checkpoint: epath.Path, abstract: TrainState, frozen: Any = None) -> TrainState:
    wanted = _parts(abstract)
    loaded = _load(checkpoint, wanted)
    rest = abstract._replace(variables=abstract.variables._replace(params=None, frozen=None))
    state = jax.tree.unflatten(
        jax.tree.structure(rest), [loaded["training"][name] for name in wanted["training"]]
    )
    return state._replace(variables=state.variables._replace(params=loaded["params"], frozen=frozen))


def restore_weights(checkpoint: epath.Path, abstract: Any) -> Any:
    return _load(checkpoint, {"params": abstract})["params"]


def metadata(checkpoint: epath.Path) -> dict[str, Any]:
    with _reading(checkpoint):
        return dict(ocp.checkpointables_metadata(_absolute(checkpoint)).custom_metadata)  # type: ignore[arg-type]


def latest(folder: epath.Path) -> epath.Path | None:
    steps = saved_steps(folder)
    return folder / str(steps[-1]) if steps else None


def restore_params(
    checkpoint: epath.Path, model: ModelSettings, mesh: Mesh | None = None, base: Any = None
) -> Any:
    """The model's tree and whatever was trained beside it. `base` fills in what the run left frozen."""
    with _reading(checkpoint):
        stored = ocp.checkpointables_metadata(_absolute(checkpoint)).metadata["params"]
    boxed = abstract_params(model)
    body = {name: tree for name, tree in stored.items() if name not in BESIDE_THE_MODEL}
    _require_same_shapes(checkpoint, {"params": merge(base, body)}, {"params": nn.unbox(boxed)})
    anywhere = (
        SingleDeviceSharding(jax.local_devices()[0]) if mesh is None else NamedSharding(mesh, PartitionSpec())
    )
    shardings = {} if mesh is None else dict(jax.tree.leaves_with_path(shardings_of(boxed, mesh)))
    wanted = jax.tree.map_with_path(
        lambda path, x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings.get(path, anywhere)), stored
    )
    return merge(base, restore_weights(checkpoint, wanted))


def _load(checkpoint: epath.Path, wanted: dict[str, Any]) -> dict[str, Any]:
    checkpoint = _absolute(checkpoint)
    with _reading(checkpoint):
        stored = ocp.checkpointables_metadata(checkpoint).metadata
        _require_same_shapes(checkpoint, {name: stored[name] for name in wanted}, wanted)
        return ocp.load_checkpointables(checkpoint, wanted)


@contextlib.contextmanager
def _reading(checkpoint: epath.Path) -> Iterator[None]:
    try:
        yield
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


def load_run(folder: epath.Path, mesh: Mesh | None = None, base: Weights | None = None) -> Weights:
    """The best weights of one of our runs if it kept those, or else its latest. `base` is what it left frozen."""
    config = results.read_versioned(folder / "config.json")
    checkpoint = latest(folder / "best") or latest(folder / "checkpoints")
    if not checkpoint:
        raise UserError(f"{folder} has no checkpoint yet.")
    model = ModelSettings(**config["settings"]["model"])
    params = restore_params(checkpoint, model, mesh, base and base.params)
    return Weights(
        model,
        {name: tree for name, tree in params.items() if name not in BESIDE_THE_MODEL},
        config["tokenizer_size"],
        config["settings"]["train"]["precision"],
        metadata(checkpoint)["weights"],
        params.get("heads", {}),
        tuple(config.get("labels", ())),
    )
