"""The `lmscale` backend of lm-evaluation-harness. `python -m lmscale.harness` is `lm_eval` with it added."""

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from lmscale import runtime
from lmscale.errors import UserError
from lmscale.evaluation.model import Model
from lmscale.loading import Precision, find_model
from lmscale.parallel.mesh import inference_mesh

try:
    import lm_eval.models  # noqa: F401  (its own backends are registered only while there is no other)
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install it with: pip install 'lmscale[harness]'") from error

# Their name for a generation option -> ours.
OPTIONS = {
    "until": "stop",
    "max_gen_toks": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


@register_model("lmscale")
class HarnessModel(LM):
    """`pretrained` is any MODEL, or a loaded model. JAX picks the devices, and `batch_tokens` the batch."""

    def __init__(
        self,
        pretrained: epath.PathLike | Model,
        precision: Precision | None = None,
        start_token: bool | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        batch_size: object = None,  # the harness passes these three to every backend
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        self.seed = seed
        if isinstance(pretrained, Model):
            if (precision, start_token, batch_tokens) != (None, None, None):
                raise UserError("Give precision, start_token and batch_tokens to lmscale.load instead.")
            self.model = pretrained
        else:
            source = find_model(str(pretrained))
            mesh = inference_mesh(source.model)
            self.model = source.load(
                precision=precision, start_token=start_token, mesh=mesh, batch_tokens=batch_tokens
            )

    def get_model_info(self) -> dict[str, str]:
        return {"model_dtype": self.model.weights.precision, "model_sha": self.model.fingerprint}

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        scores = self.model.score([request.args for request in requests])
        return [(score.logprob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return [score.logprob for score in self.model.score_documents([each.args[0] for each in requests])]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        groups = collections.defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(_our_options(request.args[1]), sort_keys=True)].append(index)
        outputs: dict[int, str] = {}
        for options, indices in groups.items():
            prompts = [requests[index].args[0] for index in indices]
            texts = self.model.generate(prompts, seed=self.seed, **json.loads(options))
            outputs.update(zip(indices, texts, strict=True))
        return [outputs[index] for index in range(len(requests))]


def _our_options(given: Mapping[str, Any]) -> dict[str, Any]:
    theirs = dict(normalize_gen_kwargs(dict(given)))
    if theirs.pop("do_sample"):
        # As transformers, to which the harness's tasks leave these.
        theirs = {"temperature": 1.0, "top_k": 50} | theirs
        theirs["top_k"] = theirs["top_k"] or None
    else:
        theirs = {name: value for name, value in theirs.items() if name not in ("top_k", "top_p")}
    if theirs.get("num_beams") == 1:
        del theirs["num_beams"]
    if unknown := [f"{name}={value}" for name, value in theirs.items() if name not in OPTIONS]:
        raise UserError(
            f"The lmscale backend cannot generate as transformers does with {', '.join(unknown)}."
        )
    theirs["until"] = [stop for stop in theirs["until"] if stop]
    return {OPTIONS[name]: value for name, value in theirs.items()}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    runtime.tune_process()
    cli_evaluate()
