"""How much memory a model needs on each device."""

from jax.sharding import Mesh

from lmscale.errors import UserError
from lmscale.models.settings import ModelSettings
from lmscale.parallel.mesh import this_machine
from lmscale.scaling.accounting import count_params

GIB = 2**30


def require_inference_fits(model: ModelSettings, mesh: Mesh) -> None:
    needed = 4 * count_params(model).total / (mesh.shape["fsdp"] * mesh.shape["tensor"])
    available = this_machine().memory_bytes
    if needed > 0.9 * available:
        raise UserError(
            f"The model's weights need {needed / GIB:.1f} GiB on each device, which has {available / GIB:.1f} GiB."
        )
