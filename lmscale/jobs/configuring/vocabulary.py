"""A model's number of embedding rows, where its settings leave that to the tokenizer."""

import dataclasses
import functools

from lmscale.data.settings import DataSettings
from lmscale.data.tokenizer import find_tokenizer
from lmscale.models.settings import ModelSettings


def planned_model(
    model: ModelSettings, data: DataSettings, tokenizer_size: int | None = None
) -> ModelSettings:
    """Before the corpus is read, a tokenizer that is yet to be trained is taken to reach its full size."""
    size = model.vocab_size or tokenizer_size
    size = size or (data.vocab_size if data.trains_tokenizer else _size_of(data.tokenizer))
    return dataclasses.replace(model, vocab_size=size)


@functools.cache
def _size_of(tokenizer: str) -> int:
    return find_tokenizer(tokenizer).vocab_size
