"""Writes one model into the workdir as a Hugging Face checkpoint."""

import logging
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from lmscale import files
from lmscale.data.framing import Frame
from lmscale.errors import UserError
from lmscale.hub.configs import TASK_HEADS
from lmscale.hub.exporting import export_model
from lmscale.hub.vocabularies import Forms
from lmscale.jobs.configuring.request import Request
from lmscale.loading import Source, find_model, short_names
from lmscale.models.weights import Weights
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
    source = find_model(settings.model)
    if source.both_orders:
        raise UserError(f"Cannot export {settings.model}: no class of transformers has both_orders=True.")
    hosts.doing("reading the weights", may_take_long=True)
    weights = source.read_weights(None)  # on every host, since Orbax waits for them all
    hosts.from_primary(lambda: _export(request, settings, source, weights))


def _export(request: Request, settings: Settings, source: Source, weights: Weights) -> None:
    forms = forms_of(source, weights)
    if forms and settings.start_token is not None:
        raise UserError(
            f"{settings.model} has special tokens of its own around a text: leave start_token out."
        )
    start_token = not forms and source.uses_start_token(settings.start_token)
    folder = request.workdir
    if request.workdir_is_default:
        key = files.fingerprint([weights.fingerprint, source.tokenizer.fingerprint, start_token])
        folder /= f"{next(short_names(source.origin))}-{key[:8]}"
    try:
        found = export_model(weights, source.tokenizer, folder, start_token=start_token, forms=forms)
    except UserError as error:
        raise UserError(f"Cannot export {settings.model}: {error}") from error
    logger.info("Exported %s as a %s.", settings.model, found.model_class.name)
    print(folder)


def forms_of(source: Source, weights: Weights) -> Forms:
    """What its training put around a text and a pair. A language model's prompts have nothing."""
    text = np.array([-1])
    if not source.model.causal or (weights.heads.keys() & TASK_HEADS and source.job != "reward"):
        return [source.template.joined([text] * count) for count in (1, 2)]
    if not source.model.encoder_layers:
        return ()
    frame = Frame.of(source.tokenizer)
    rows = frame.source(text), frame.source([-1, frame.end, frame.end, -1])
    return [{"tokens": row, "types": np.zeros_like(row)} for row in rows]
