"""Finding and reading Orbax checkpoints. They hold whole arrays by name, so any mesh can read them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from orbax.checkpoint import v1 as ocp

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.models.parts import body
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import abstract_params
from lmscale.models.weights import Weights
from lmscale.nested import merge
from lmscale.parallel.sharding import shardings_of
from lmscale.training.orbax_errors import cause_of, silence_orbax
from lmscale.training.step import TrainState

# On a disk Orbax takes the suffix off a folder's name once it is complete; in a bucket it adds the file.
UNFINISHED, COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"
_START_AFRESH = "Restore it from a copy, or delete the run's folder to train it afresh."


class _Opened(NamedTuple):
    path: epath.Path
    shapes: dict[str, Any]  # by part
    metadata: dict[str, Any]


def saved_steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints. Looking changes nothing, so it is safe beside a run that is saving."""
    if not folder.exists():
        return []
    # A damaged one must count, or its run would silently start over.
    numbered = [path for path in folder.iterdir() if path.name.isdigit()]
    in_bucket = files.is_remote(folder)
    return sorted(int(path.name) for path in numbered if not in_bucket or (path / COMMITTED).exists())


def latest(folder: epath.Path) -> epath.Path | None:
    steps = saved_steps(folder)
    return folder / str(steps[-1]) if steps else None


def kept(run: epath.Path) -> epath.Path:
    """What a run's folder opens as: its best weights if it keeps those, or else its latest."""
    if best := latest(run / "best"):
        return best
    if not (newest := latest(run / "checkpoints")):
        raise UserError(f"{run} has no checkpoint yet.")
    stored = metadata(newest)
    if stored.get("has_best"):
        raise UserError(f"{run / 'best'}, which held the run's weights, is gone. {_START_AFRESH}")
    if stored.get("steps_left") and (summary := results.read_summary(run)) and summary.status == "finished":
        raise UserError(
            f"The last checkpoint of {run} is gone. Repeat its command to train those steps again."
        )
    return newest


def checksum(tree: Any) -> int:
    """Of the arrays' bits, in whole numbers, so that it is the same on any mesh."""
    total, on_devices = 0, []
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            total += int(_bits(leaf).sum(dtype=np.uint32))
        elif leaf.is_fully_addressable and jax.default_backend() == "cpu":  # in reach, with no compiling
            total += checksum([np.asarray(x.data) for x in leaf.addressable_shards if not x.replica_id])
        else:
            on_devices.append(leaf)
    return (total + (int(_sum_of_bits(on_devices)) if on_devices else 0)) % 2**32


def _bits(array: Any) -> Any:
    return array.view(f"uint{8 * array.dtype.itemsize}")


@jax.jit
def _sum_of_bits(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([_bits(leaf).sum(dtype=jnp.uint32) for leaf in leaves]).sum()


def absolute(path: epath.Path) -> epath.Path:
    return path if path.is_absolute() else path.resolve()


def parts_of(state: TrainState) -> dict[str, Any]:
    """The weights lie apart, so that scoring reads nothing else. The rest is flat: optax's classes may change."""
    return {
        "params": state.variables.params,
        "training": {name.replace("/", "-"): x for name, x in _by_name(_without_weights(state)).items()},
    }


def _without_weights(state: TrainState) -> TrainState:
    return state._replace(variables=state.variables._replace(params=None, frozen=None))


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def metadata(checkpoint: epath.Path) -> dict[str, Any]:
    return _open(checkpoint).metadata


def restore_state(checkpoint: epath.Path, abstract: TrainState, frozen: Any = None) -> TrainState:
    wanted = parts_of(abstract)
    loaded = _load(_open(checkpoint), wanted)
    rest = [loaded["training"][name] for name in wanted["training"]]
    state = jax.tree.unflatten(jax.tree.structure(_without_weights(abstract)), rest)
    return state._replace(variables=state.variables._replace(params=loaded["params"], frozen=frozen))


def restore_weights(checkpoint: epath.Path, abstract: Any) -> Any:
    return _load(_open(checkpoint), {"params": abstract})["params"]


def restore_params(
    checkpoint: epath.Path, model: ModelSettings, mesh: Mesh | None = None, base: Any = None
) -> Any:
    """The model's tree and whatever was trained beside it. `base` fills in what the run left frozen."""
    return _params(_open(checkpoint), model, mesh, base)


def load_run(folder: epath.Path, mesh: Mesh | None = None, base: Weights | None = None) -> Weights:
    """The `kept` weights of one of our runs. `base` is what it left frozen."""
    config = results.read_versioned(folder / "config.json")
    model, checkpoint = ModelSettings(**config["settings"]["model"]), _open(kept(folder))
    params = _params(checkpoint, model, mesh, base and base.params)
    return Weights(
        model,
        body(params),
        config["tokenizer_size"],
        config["settings"]["train"]["precision"],
        checkpoint.metadata["weights"],
        params.get("heads", {}),
        tuple(config.get("labels", ())),
    )


def _params(checkpoint: _Opened, model: ModelSettings, mesh: Mesh | None, base: Any) -> Any:
    stored, boxed = checkpoint.shapes["params"], abstract_params(model)
    _require_same_shapes(checkpoint.path, {"params": merge(base, body(stored))}, {"params": nn.unbox(boxed)})
    anywhere = (
        SingleDeviceSharding(jax.local_devices()[0]) if mesh is None else NamedSharding(mesh, PartitionSpec())
    )
    shardings = {} if mesh is None else dict(jax.tree.leaves_with_path(shardings_of(boxed, mesh)))
    wanted = jax.tree.map_with_path(
        lambda path, x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings.get(path, anywhere)), stored
    )
    return merge(base, _load(checkpoint, {"params": wanted})["params"])


def _open(path: epath.Path) -> _Opened:
    with _reading(path):
        found = ocp.checkpointables_metadata(absolute(path))
        # Where Orbax cannot parse a file, it gives nothing.
        if not (
            isinstance(found.custom_metadata, dict) and found.custom_metadata and found.metadata.get("params")
        ):
            raise ValueError("its metadata is incomplete")
    return _Opened(path, found.metadata, found.custom_metadata)


def _load(checkpoint: _Opened, wanted: dict[str, Any]) -> dict[str, Any]:
    with _reading(checkpoint.path):
        if not all(map(checkpoint.shapes.get, wanted)):
            raise ValueError("its metadata is incomplete")
        _require_same_shapes(checkpoint.path, {name: checkpoint.shapes[name] for name in wanted}, wanted)
        loaded = ocp.load_checkpointables(absolute(checkpoint.path), wanted)
        # TensorStore checks its indices, but not the values. Early checkpoints have no sums.
        for name, expected in checkpoint.metadata.get("checksums", {}).items():
            if name in loaded and checksum(loaded[name]) != expected:
                raise ValueError(f"the values in {name}/ are not those that were saved")
        return loaded


@contextlib.contextmanager
def _reading(checkpoint: epath.Path) -> Iterator[None]:
    silence_orbax()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Orbax passes on whatever its storage layer raised.
        if not checkpoint.exists():
            advice = "A run that is still training has replaced it: try again."
        elif checkpoint.parent.name == "best":
            advice = _START_AFRESH
        else:
            advice = "If it is damaged, move it away: training then resumes from the one before, or from the start."
        # Hosts carry on after a UserError, which all of them meet. This may be one host's alone.
        raise (UserError if jax.process_count() == 1 else OSError)(
            f"The checkpoint {checkpoint} cannot be read ({cause_of(error)}). {advice}"
        ) from error


def _require_same_shapes(checkpoint: epath.Path, stored: Any, wanted: Any) -> None:
    has, needs = ({name: x.shape for name, x in _by_name(tree).items()} for tree in (stored, wanted))
    differences = [
        f"{name} is {has.get(name, 'absent')} there and {needs.get(name, 'absent')} here"
        for name in sorted(has | needs)
        if has.get(name) != needs.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
        raise UserError(f"{checkpoint} holds another model: {'; '.join(differences[:6])}{more}.")
