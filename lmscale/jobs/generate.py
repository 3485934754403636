"""Prints a model's continuation of a prompt."""

import re
import sys
from dataclasses import dataclass, field
from typing import Annotated

from lmscale.errors import UserError
from lmscale.evaluation.search import BeamRule
from lmscale.jobs.configuring.request import Request
from lmscale.loading import Precision, find_model
from lmscale.parallel import hosts
from lmscale.parallel.mesh import MeshSettings, inference_mesh

MOST_SAMPLES = 10_000
ESCAPES = {"n": "\n", "t": "\t", "c": ",", "\\": "\\"}


@dataclass(frozen=True)
class Settings:
    model: Annotated[str, "A run's folder, a Hugging Face folder or a hub name."] = ""
    prompt: Annotated[
        str, "The text to continue, or an encoder-decoder's source. Without one, a document starts."
    ] = ""
    max_tokens: Annotated[int | None, "Most new tokens; by default 64, or half a shorter context."] = None
    stop: Annotated[
        tuple[str, ...], r"Stop before any of these strings; \n is a line end, \t a tab and \c a comma."
    ] = ()
    temperature: Annotated[
        float | None,
        "0 takes the likeliest token, and is the default unless top_k, top_p or samples is set; then 1.",
    ] = None
    top_k: Annotated[int | None, "Sample only from this many likeliest tokens."] = None
    top_p: Annotated[float, "Sample only from the likeliest tokens that hold this much probability."] = 1.0
    beams: Annotated[int, "Above 1, search with this many beams."] = 1
    length_penalty: Annotated[float, "How strongly beam search favours longer continuations."] = 0.6
    beam_rule: Annotated[BeamRule, "Whose beam search to follow in ranking and ending outputs."] = "gnmt"
    min_tokens: Annotated[int, "The end-of-text token waits for this many new tokens."] = 0
    no_repeat_ngram: Annotated[int | None, "No run of this many tokens is written twice."] = None
    samples: Annotated[int, "How many continuations to sample."] = 1
    seed: Annotated[int, "Seed for sampling."] = 0
    start_token: Annotated[
        bool | None, "Put the start token before the prompt; by default as the model does."
    ] = None
    precision: Annotated[Precision | None, "By default a run's own, and float32 for an import."] = None
    mesh: MeshSettings = field(default_factory=MeshSettings)

    def __post_init__(self) -> None:
        if not 1 <= self.samples <= MOST_SAMPLES:
            raise UserError(f"samples must be from 1 to {MOST_SAMPLES:,}, not {self.samples}.")
        if self.temperature == 0 and self.samples > 1:
            raise UserError("At temperature 0 all samples are the same: raise it, or set samples=1.")

    @property
    def usual_temperature(self) -> float:
        return float(self.samples > 1 or self.top_k is not None or self.top_p != 1)


def run(request: Request) -> None:
    settings = request.settings(Settings)
    if request.overrides.get("stop") and not settings.stop:
        raise UserError(r"Commas separate the strings of stop. To stop at a comma, write \c.")
    source = find_model(settings.model)
    source.require_language_model()
    model = source.load(
        precision=settings.precision,
        start_token=settings.start_token,
        mesh=inference_mesh(source.model, settings.mesh),
    )
    continuations = model.generate(
        [settings.prompt] * settings.samples,
        min(64, source.model.context // 2) if settings.max_tokens is None else settings.max_tokens,
        [re.sub(r"\\([ntc\\])", lambda escape: ESCAPES[escape[1]], stop) for stop in settings.stop],
        temperature=settings.usual_temperature if settings.temperature is None else settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        beams=settings.beams,
        length_penalty=settings.length_penalty,
        beam_rule=settings.beam_rule,
        min_tokens=settings.min_tokens,
        no_repeat_ngram=settings.no_repeat_ngram,
        truncate="end" if source.model.encoder_layers else "start",
        seed=settings.seed,
    )
    if hosts.is_primary():
        continued = "" if source.model.encoder_layers else settings.prompt
        text = "\n---\n".join(continued + continuation for continuation in continuations)
        print(_visible(text) if sys.stdout.isatty() else text)


def _visible(text: str) -> str:
    """A model can write control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
