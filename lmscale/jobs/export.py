"""Writes one model into the workdir as a Hugging Face checkpoint."""

import logging
from dataclasses import dataclass
from typing import Annotated

from lmscale import files
from lmscale.errors import UserError
from lmscale.hub.exporting import export_model
from lmscale.jobs.request import Request
from lmscale.loading import find_model, short_names
from lmscale.parallel import hosts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    model: Annotated[str, "A run's folder, a Hugging Face folder or a hub name."] = ""
    start_token: Annotated[
        bool | None, "Have the tokenizer put the start token before every text; by default as the model does."
    ] = None


def run(request: Request) -> None:
    settings = request.settings(Settings)
    hosts.from_primary(lambda: _export(request, settings))


def _export(request: Request, settings: Settings) -> None:
    source = find_model(settings.model)
    start_token = source.uses_start_token(settings.start_token)
    weights = source.read_weights(None)
    folder = request.workdir
    if request.workdir_is_default:
        key = files.fingerprint([weights.fingerprint, source.tokenizer.fingerprint, start_token])
        folder /= f"{next(short_names(source.origin))}-{key[:8]}"
    try:
        architecture = export_model(weights, source.tokenizer, folder, start_token=start_token)
    except UserError as error:
        raise UserError(f"Cannot export {settings.model}: {error}") from error
    logger.info("Exported %s as a %s.", settings.model, architecture.classes[0].name)
    print(folder)
