"""One table per Hugging Face architecture. Import reads it left to right, export right to left."""

from lmscale.hub.architectures.bart import BART
from lmscale.hub.architectures.decoders import GPT1, GPT2, GPT_NEO, GPT_NEOX, LLAMA, QWEN3
from lmscale.hub.architectures.encoders import ALBERT, BERT, DISTILBERT, ELECTRA, ROBERTA
from lmscale.hub.architectures.table import Architecture, ModelClass, Module

__all__ = ["ARCHITECTURES", "Architecture", "ModelClass", "Module"]

# Export takes the first that fits.
ARCHITECTURES = {
    each.model_type: each
    for each in (
        GPT2,
        GPT1,
        GPT_NEO,
        GPT_NEOX,
        LLAMA,
        QWEN3,
        ROBERTA,
        BERT,
        DISTILBERT,
        ALBERT,
        ELECTRA,
        BART,
    )
}
