"""A Hugging Face config.json to `ModelSettings` and back."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from etils import epath

from lmscale import files
from lmscale.errors import UserError
from lmscale.hub.architectures import ARCHITECTURES, Architecture, ModelClass
from lmscale.models.settings import ModelSettings

# In any architecture: packed weights, the repository's own model code, and scaled rotary positions.
ALWAYS_ASSUMED = {"quantization_config": None, "auto_map": None, "rope_type": "default"}
DERIVED = ("mlp_width", "kv_heads")  # may be null
# transformers lets these names override an architecture's own: their name -> attribute of ModelSettings.
SYNONYMS = {
    "hidden_size": "width",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "layers",
    "max_position_embeddings": "context",
    "rope_theta": "rotary_base",
    "partial_rotary_factor": "rotary_fraction",
    "is_causal": "causal",
}
LABELLED = {"classes", "tokens"}  # the heads whose outputs have names
TASK_HEADS = {*LABELLED, "choice", "span"}


class Description(NamedTuple):
    """All that config.json says."""

    architecture: Architecture
    model_class: ModelClass
    model: ModelSettings
    labels: tuple[str, ...]
    decoder_start: tuple[int, ...]


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot import {name}: {error}") from error


def read_folder(name: str, folder: epath.Path) -> Description:
    with naming(name):
        if not (folder / "config.json").exists():
            raise UserError("it has no config.json.")
        config = files.read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        try:
            return _describe(config, generation)
        except UserError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"config.json holds a value of the wrong type ({error}).") from error


def _describe(config: Mapping[str, Any], generation: epath.Path) -> Description:
    architecture, model = architecture_of(config), read_config(config)
    named = (each for each in architecture.classes if each.name in (config.get("architectures") or ()))
    model_class = next(named, architecture.classes[0])
    if not model_class.predicts_text:  # it has no output layer of its own
        model = dataclasses.replace(model, tied=True)
    labels = _read_labels(config) if model_class.heads & LABELLED else ()
    start = _read_decoder_start(config, generation, model.vocab) if model.encoder_layers else ()
    return Description(architecture, model_class, model, labels, start)


def _read_decoder_start(config: Mapping[str, Any], generation: epath.Path, vocab: int) -> tuple[int, ...]:
    # Where there is a file for generation, transformers takes the forced token from it alone.
    rules = files.read_json(generation) if generation.exists() else config
    first = rules.get("decoder_start_token_id", config.get("decoder_start_token_id", 2))
    forced = rules.get("forced_bos_token_id")
    start = (first,) if forced is None else (first, forced)
    if not all(type(token) is int and 0 <= token < vocab for token in start):
        raise UserError(f"decoder_start_token_id and forced_bos_token_id must be token ids, not {start}.")
    return start


def write_decoder_start(start: tuple[int, ...]) -> dict[str, int]:
    return dict(zip(("decoder_start_token_id", "forced_bos_token_id"), start, strict=False))


def _read_labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if sorted(names) != list(range(len(names))):
        raise UserError(f"id2label must number its labels from 0, not as {sorted(names)}.")
    labels = tuple(name for _, name in sorted(names.items())) or unnamed(config.get("num_labels", 2))
    if len(labels) > 1 and config.get("problem_type") not in (None, "single_label_classification"):
        raise UserError(
            f"problem_type={config['problem_type']!r} is not supported: a head gives one class or one number."
        )
    return labels


def unnamed(count: int) -> tuple[str, ...]:
    """What transformers calls outputs that have no names."""
    return tuple(f"LABEL_{index}" for index in range(count))


def write_labels(labels: tuple[str, ...]) -> dict[str, Any]:
    config = {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    return config if labels else {}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise UserError(f"model_type={model_type!r} is not one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[model_type]


def read_config(config: Mapping[str, Any]) -> ModelSettings:
    """Refuses, by name, any key that asks for mathematics which the settings cannot express."""
    architecture = architecture_of(config)
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(rope_key) or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UserError(f"{rope_key}={rope} is not supported: only unscaled rotary positions are.")

    values = dict(architecture.settings)
    for name, key in architecture.keys.items():
        value = rope.get(key.nested, config.get(name, key.default))
        if key.words and value not in key.words:
            raise UserError(f"{name}={value!r} is not one of {', '.join(key.words)}.")
        if not _same_kind(value, key.default) and not (value is None and key.setting in DERIVED):
            raise UserError(f"{name}={value!r} is of the wrong type.")
        value = value - key.surplus if key.surplus else value
        values[key.setting] = key.words[value] if key.words else value
    model = ModelSettings(**{**values, **architecture.read(config, values)})

    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise UserError(f"layer_types={config['layer_types']} is not supported: only full_attention is.")
    synonyms = {
        name: getattr(model, attribute)
        for name, attribute in SYNONYMS.items()
        if name not in architecture.keys
    }
    for name, expected in (ALWAYS_ASSUMED | synonyms | _implied(architecture, model)).items():
        value = rope.get(name, config.get(name, architecture.absent.get(name)))
        if value is not None and value != expected:
            raise UserError(f"{name}={value!r} is not supported: lmscale can express only {expected!r} here.")
    return model


def write_config(architecture: Architecture, model: ModelSettings) -> dict[str, Any]:
    """As much of the model as the architecture has keys for; reading it back shows what was lost."""
    model = explicit(model)
    config: dict[str, Any] = {"model_type": architecture.model_type}
    config |= {name: value for name, value in _implied(architecture, model).items() if value is not None}
    for name, key in architecture.keys.items():
        value = getattr(model, key.setting)
        if key.words:
            value = next((theirs for theirs, ours in key.words.items() if ours == value), None)
        if value is not None:
            value = value + key.surplus if key.surplus else value
            config[name] = float(value) if isinstance(key.default, float) else value
    return {**config, **architecture.write(model)}


def explicit(model: ModelSettings) -> ModelSettings:
    """The same model with every derived size written out."""
    return dataclasses.replace(
        model, heads=model.num_heads, kv_heads=model.num_kv_heads, mlp_width=model.mlp_dim
    )


def _same_kind(value: Any, default: Any) -> bool:
    kind = int if default is None else type(default)
    return type(value) is kind or (kind is float and type(value) is int)


def _implied(architecture: Architecture, model: ModelSettings) -> dict[str, Any]:
    echoes = {name: getattr(model, attribute) for name, attribute in architecture.echoes.items()}
    return {**architecture.assumes, **echoes}
