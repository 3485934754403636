"""What every stage of distillation shares: the student's shape, its start, and what the teacher adds to a plan."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import Flat, flatten
from lmscale.jobs.running.base_model import Base, find_base
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params, abstract_params
from lmscale.objectives.distill_losses import Imitation, LossSettings
from lmscale.scaling.accounting import Workload, count_params, flops_per_token
from lmscale.training import checkpoints

Stage = Literal["general", "layers", "logits"]

THREE_LOSSES = {"loss.soft": 5.0, "loss.hard": 2.0, "loss.cosine": 1.0, "loss.temperature": 2.0}
LAYER_LOSSES = {"loss.hard": 0.0, "loss.embedding": 1.0, "loss.attention": 1.0, "loss.hidden": 1.0}


@dataclass(frozen=True)
class StudentFile:
    student: Annotated[str | None, "A MODEL that the student starts as, such as an earlier stage's run."] = (
        None
    )


@dataclass(frozen=True)
class StudentSettings:
    base: Annotated[str, "The teacher: any MODEL."] = ""
    method: Annotated[
        Literal["distilbert", "tinybert"], "Whose student, losses and optimizer are the defaults."
    ] = "distilbert"
    stage: Annotated[
        Stage | None, "Run only this stage: on a corpus, or on a task by the teacher's layers or its logits."
    ] = None
    alone: Annotated[
        bool, "Train the same student, from the same start, only on the true tokens or labels."
    ] = False
    from_scratch: Annotated[
        bool, "Start from random weights, as tinybert does, and not from the teacher's layers."
    ] = False
    loss: LossSettings = field(default_factory=LossSettings)
    model: ModelSettings = field(default_factory=ModelSettings)

    @property
    def imitation(self) -> Imitation:
        """Refuses a student that cannot be compared with the teacher."""
        student, teacher = self.model, find_base(self.base).model
        loss = LossSettings() if self.alone else self.loss
        if any(own.encoder_layers or own.is_lstm or own.input != "table" for own in (student, teacher)):
            raise UserError(
                "Distillation is for transformers with one stack of layers and a table of embeddings."
            )
        for name in ("causal", "vocab_size", *["num_heads"] * bool(loss.attention)):
            if getattr(student, name) != getattr(teacher, name):
                raise UserError(
                    f"The student's model.{name.removeprefix('num_')} must be the teacher's, "
                    f"{getattr(teacher, name)}, not {getattr(student, name)}."
                )
        if student.layers > teacher.layers or student.context > teacher.context:
            raise UserError(
                f"The student can have at most the teacher's model.layers ({teacher.layers}) and "
                f"model.context ({teacher.context})."
            )
        if 0 < student.segment_rows < teacher.segment_rows:
            raise UserError(f"model.segment_types must be None or the teacher's, {teacher.segment_types}.")
        if loss.attention and any(own.window or own.positions == "relative" for own in (student, teacher)):
            raise UserError(
                "Scores with windows or relative positions are not compared: set loss.attention=0."
            )
        return Imitation(student, teacher, loss)


def student_defaults(known: Flat, on_corpus: bool) -> Flat:
    """The student's shape and start, which follow from the teacher unless files.student brings its own."""
    teacher = find_base(known.get("base", ""))
    if student := known.get("files.student"):
        return find_base(student).defaults
    model = teacher.model
    shape: dict[str, Any] = {"layers": max(1, model.layers // 2)}
    if known.get("method") == "tinybert":
        # BERT-base's heads of 64 become 26, so its width of 768 becomes 312.
        heads = known.get("model.heads") or model.num_heads
        width = known.get("model.width") or heads * 2 * max(1, round(model.head_dim * 13 / 64))
        shape = dict.fromkeys(("kv_heads", "embedding_width", "adapter_width", "lora_rank", "mup_base_width"))
        shape |= {"layers": max(1, model.layers // 3), "width": width, "heads": heads, "shared": "none"}
        shape["mlp_width"] = round(width * 1200 / 312)
        return teacher.defaults | flatten({"model": shape, "from_scratch": True})
    if on_corpus and model.segment_rows > 1 and not model.embedding_width:
        # The pooler is not trained here. It is the one that fine-tuning gives a DistilBERT.
        shape |= {"segment_types": None, "pooler": "relu"}
    return teacher.defaults | flatten({"model": shape})


def copied_layers(student: int, teacher: int) -> list[int]:
    """Spread evenly, from the first to the last."""
    return np.linspace(0, teacher - 1, student).round().astype(int).tolist()


@dataclass(frozen=True)
class Start:
    """Where a student's first weights come from. Making one checks that they fit."""

    settings: StudentSettings
    student: str | None

    def __post_init__(self) -> None:
        teacher, origin = find_base(self.settings.base), self.origin
        if self.student and self.settings.from_scratch:
            raise UserError(
                "The student starts either from_scratch or as files.student: give one of the two."
            )
        if origin is None:
            return
        if origin.tokenizer.pieces != teacher.tokenizer.pieces:
            raise UserError(f"files.student: {self.student} has another vocabulary than the teacher.")
        has, needs = (
            {name: x.shape for name, x in traverse_util.flatten_dict(tree, sep="/").items()}
            for tree in (self._body(), nn.unbox(abstract_params(self.settings.model)))
        )
        differing = [name for name in sorted(has | needs) if has.get(name) != needs.get(name)]
        if differing or origin.model.num_heads != self.settings.model.num_heads:
            raise UserError(
                f"The student cannot start from {origin.source.origin}: model.* gives it another shape of "
                f"{[*differing, 'attention heads'][0]}. Leave those settings out"
                + ("." if self.student else ", or set from_scratch=True.")
            )

    @property
    def origin(self) -> Base | None:
        return None if self.settings.from_scratch else find_base(self.student or self.settings.base)

    @property
    def fingerprint(self) -> list[Any]:
        """Of the weights that the run starts from and learns from."""
        teacher = find_base(self.settings.base)
        return [
            self.origin and self.origin.fingerprint,
            self.settings.imitation.loss.taught and teacher.fingerprint,
        ]

    @property
    def note(self) -> str:
        model, teacher = self.settings.model, find_base(self.settings.base).model
        layers = ", ".join(map(str, copied_layers(model.layers, teacher.layers)))
        start = self.student or (
            "random weights" if self.settings.from_scratch else f"the teacher's layers {layers}"
        )
        return (
            f"The student has {model.layers} of the teacher's {teacher.layers} layers and {model.width} of its "
            f"width of {teacher.width}. It starts from {start}."
        )

    def values(self, heads: Params) -> Params:
        """The leaves of the student's tree that are not random."""
        if self.origin is None:
            return {}
        beside = {"heads": heads, "aides": self._projections()}
        return self._body() | {name: tree for name, tree in beside.items() if tree}

    def _body(self) -> Params:
        assert self.origin
        params, model, teacher = dict(self.origin.weights.params), self.settings.model, self.origin.model
        if self.student:
            return params
        layers = copied_layers(model.layers, teacher.layers)
        params["layers"] = jax.tree.map(lambda x: x[layers] if len(x) > 1 else x, params["layers"])
        if not model.segment_rows and "segment_embedding" in params:
            # Every token of a single text had this added, so the copied layers expect it.
            first = params.pop("segment_embedding")[0]
            if "position_embedding" in params:
                params["position_embedding"] = params["position_embedding"] + first
        if "position_embedding" in params:
            params["position_embedding"] = params["position_embedding"][: model.context]
        return params

    def _projections(self) -> Params:
        """Those that an earlier stage has learnt go on learning."""
        wanted = nn.unbox(jax.eval_shape(self.settings.imitation.init_projections, jax.random.key(0)))
        if not (wanted and self.student and self.origin and (folder := self.origin.source.run_folder)):
            return {}
        checkpoint = checkpoints.kept(folder)
        stored = checkpoints.restore_params(checkpoint, self.origin.model, None, self.origin.weights.params)
        return {
            name: jax.tree.map(np.asarray, own)
            for name, own in stored.get("aides", {}).items()
            if name in wanted and own["kernel"].shape == wanted[name]["kernel"].shape
        }


def teacher_values(teacher: Base, heads: Params, needed: Sequence[str]) -> Params:
    """The frozen tree. Nothing of it may be left at random."""
    if missing := [name for name in needed if name not in heads]:
        raise UserError(
            f"The teacher {teacher.source.origin} has no {missing[0]} head, so it has no predictions to learn from. "
            "Give another teacher, or set method=tinybert or loss.soft=0."
        )
    return teacher.weights.params | ({"heads": {name: heads[name] for name in needed}} if needed else {})


def with_teacher(workload: Workload, imitation: Imitation, predicted: float = 0.0) -> Workload:
    """The teacher only runs forwards. `predicted` is the share of the tokens that have logits for the vocabulary."""
    student, teacher, loss = imitation.student, imitation.teacher, imitation.loss
    if not loss.taught:
        return workload
    projections = jax.eval_shape(imitation.init_projections, jax.random.key(0))
    projected = bool(loss.embedding) + student.layers * bool(loss.hidden)
    predicted *= bool(loss.soft)

    def flops(length: int) -> float:
        compared = (
            projected * 6 * student.width * teacher.width + 6 * predicted * student.vocab * student.output_dim
        )
        compared += bool(loss.attention) * student.layers * length * (6 * student.width + 2 * teacher.width)
        return (
            workload.flops_per_token(length)
            + flops_per_token(teacher, length, predicted=predicted) / 3
            + compared
        )

    # In numbers a token: the student keeps about 16 × width a layer; the teacher works on one layer at a time,
    # and leaves its states, queries and keys. Logits, their softmax and their gradient are all float32.
    kept = 16 * teacher.width + 5 * student.layers * teacher.width + 8 * predicted * student.vocab
    kept += bool(loss.attention) * 4 * student.layers * student.num_heads * student.context
    return dataclasses.replace(
        workload,
        flops_per_token=flops,
        other_params=workload.other_params + sum(x.size for x in jax.tree.leaves(projections)),
        frozen_params=count_params(teacher).total,
        activations=workload.activations + kept / (16 * student.width * student.layers),
    )
