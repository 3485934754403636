"""KagNet: multiple-choice questions, answered from a frozen encoder and paths in a knowledge graph."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import linen as nn

from lmscale import files
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.finetuning.material import Material, load_material
from lmscale.finetuning.objective import TaskObjective
from lmscale.finetuning.splits import TRAIN
from lmscale.finetuning.template import Template
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.finetune import job as finetune
from lmscale.jobs.inputs import local
from lmscale.jobs.kagnet.course import KagNetCourse, plan_for
from lmscale.jobs.kagnet.settings import KagNetSettings, defaults
from lmscale.jobs.running.base_model import find_base
from lmscale.jobs.running.course import TrainingJob
from lmscale.jobs.running.training import run_sweep
from lmscale.kagnet import builtin
from lmscale.kagnet.cache import remembered
from lmscale.kagnet.questions import Questions
from lmscale.kagnet.schemas import Knowledge, graph_identity
from lmscale.kagnet.settings import GraphFileSettings, GraphSettings
from lmscale.kagnet.statements import statement_vectors
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import init_params
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine

Settings = KagNetSettings
# Reads the built-in task when no MODEL is named. No training could help it there, so it has none.
UNTRAINED = ModelSettings(layers=1, width=32, context=64, vocab_size=ByteTokenizer.vocab_size, causal=False)


def material_for(settings: Settings) -> tuple[Material, str | None]:
    """The questions, and the graph's file."""
    base = find_base(settings.base) if settings.base else None
    model, tokenizer = (base.model, base.tokenizer) if base else (UNTRAINED, ByteTokenizer())
    template, task = (
        Template(model, tokenizer, settings.train.length or model.context),
        settings.task_settings,
    )
    if settings.task != builtin.NAME:
        return load_material(task, template), settings.files.graph
    written = GraphFileSettings(**builtin.write_task())
    material = load_material(dataclasses.replace(task, task="choice", files=written), template)
    named = dataclasses.replace(
        material.task, name=builtin.NAME, generate=lambda split: ()
    )  # so it is synthetic
    return dataclasses.replace(material, task=named), written.graph


def courses(runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path) -> dict[str, KagNetCourse]:
    """The graph and the encoder do their work here, once for all runs. The quick checks come first."""
    hosts.doing("reading the questions and the graph", may_take_long=True)
    inputs = {name: material_for(settings) for name, settings in runs.items()}
    identities = {graph: graph_identity(graph) for _, graph in inputs.values() if graph}
    knowledge_of, shared, made = functools.cache(Knowledge), dict[str, Any](), {}
    for name, settings in runs.items():
        material, graph = inputs[name]
        texts = {split: [item.texts for item in items] for split, items in material.items.items()}
        encoder = [settings.base and find_base(settings.base).fingerprint, material.template.length]
        knowledge = knowledge_of(graph, settings.graph.concept_width) if settings.use_graph else None
        if (
            key := files.fingerprint([texts, encoder, knowledge and [graph, vars(settings.graph)]])
        ) not in shared:
            shared[key] = (
                _schemas(knowledge, texts, settings.graph),
                _statements(settings.base, material, machine),
            )
        schemas, statements = shared[key]
        splits = {
            s: Questions(items, statements[s], knowledge, schemas[s]) for s, items in material.items.items()
        }
        fingerprint = files.fingerprint([material.fingerprint, encoder[0], graph and identities[graph]])
        made[name] = KagNetCourse(settings, material, splits, fingerprint, machine)
    return made


def _schemas(
    knowledge: Knowledge | None, texts: Mapping[str, Any], settings: GraphSettings
) -> dict[str, Any]:
    return {split: knowledge.schemas(own, settings) if knowledge else {} for split, own in texts.items()}


def _statements(name: str, material: Material, machine: Machine) -> dict[str, np.ndarray]:
    """By split. Each value is standardised over the training set, since an encoder's differ widely in size."""
    template, base = material.template, find_base(name) if name else None
    model, execution = template.model, Execution(machine.platform)
    encoder = TaskObjective(model, execution, material.shape, template.summary, model.vocab, trained="head")

    def encode(split: str) -> dict[str, np.ndarray]:
        untrained = jax.jit(lambda: nn.unbox(init_params(model, jax.random.key(0))))
        params = base.weights.params if base else untrained()
        return {"vectors": statement_vectors(encoder, params, material.examples[split])}

    vectors = {}
    for split, examples in material.examples.items():
        tokens = [[text["tokens"].tolist() for text in example.texts] for example in examples]
        inputs = [base and base.fingerprint, dataclasses.asdict(model), tokens]
        vectors[split] = remembered(inputs, functools.partial(encode, split))["vectors"]
    seen = vectors[TRAIN][vectors[TRAIN].any(-1)]
    return {split: (x - seen.mean(0)) / (seen.std(0) + 1e-6) for split, x in vectors.items()}


JOB = TrainingJob(
    "kagnet",
    Settings,
    lambda settings, machine: plan_for(settings, material_for(settings)[0], machine)[0],
    courses,
    lambda settings: (
        finetune.local_inputs(settings) + local([settings.files.graph])
    ),  # No plan opens the graph.
    defaults,
    finetune.scored_with,
    defaults_follow=("task",),
    keeps_best=True,
)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
