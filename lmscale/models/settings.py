"""What a model is (`ModelSettings`), and how it is computed (`Execution`)."""

import math
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from lmscale.errors import UserError, require_positive

# Matrix units on every accelerator work in tiles of this many rows.
VOCAB_MULTIPLE = 128
# ELMo's character CNN: the 64ths of its filters that span 1 to 7 characters.
CHARACTER_DIM, HIGHWAYS, FILTER_SHARES = 16, 2, (1, 1, 2, 4, 8, 16, 32)
GLYPH_SIDE, GLYPH_CHANNELS, GLYPH_DIM = 36, 32, 128
CELLS_PER_LEVEL = 8  # of an ON-LSTM's order

_FOR_CHARACTERS = ("word_length", "filters")
_FOR_ANY_BODY = (
    *("body", "layers", "width", "mlp_width", "context", "vocab_size", "causal", "tied", "pooler", "dropout"),
    *("input", "font", *_FOR_CHARACTERS),
)


@dataclass(frozen=True)
class ModelSettings:
    """The defaults are GPT-2's."""

    layers: Annotated[int, "Transformer blocks, or LSTM layers."] = 12
    width: Annotated[int, "Size of the residual stream; each direction of an LSTM has half."] = 768
    heads: Annotated[int | None, "Attention heads; by default one per `head_width` of the width."] = None
    head_width: Annotated[int, "Widest head to aim for when `heads` is not given."] = 64
    kv_heads: Annotated[int | None, "Key and value heads, if fewer than `heads`."] = None
    mlp_width: Annotated[
        int | None, "Feed-forward size, or an LSTM's cells; four times the width by default."
    ] = None
    context: Annotated[int, "Most tokens that the model sees at once."] = 1024
    vocab_size: Annotated[int | None, "Embedding rows; the tokenizer's size by default."] = None
    causal: Annotated[bool, "A token sees only earlier ones. False makes an encoder."] = True
    encoder_layers: Annotated[int | None, "Blocks of an encoder, which `layers` then attend to."] = None
    shared: Annotated[Literal["none", "attention", "mlp", "all"], "What all layers share, as in ALBERT."] = (
        "none"
    )
    embedding_width: Annotated[int | None, "Size of embeddings, if they are projected to the width."] = None
    embedding_norm: Annotated[bool, "Normalise the summed embeddings."] = False
    scale_embedding: Annotated[bool, "Multiply token embeddings by √width."] = False
    segment_types: Annotated[
        int | None,
        "Embeddings that tell the texts of a pair apart; relative positions ask only whether two differ.",
    ] = None
    positions: Annotated[
        Literal["learned", "rotary", "sinusoidal", "relative"],
        "How the model knows a token's place; `relative` is Transformer-XL's way.",
    ] = "learned"
    memory: Annotated[int | None, "Tokens of earlier rows that pre-training also attends to."] = None
    rotary_base: Annotated[float, "Longest rotary wavelength, over 2π."] = 10_000.0
    rotary_fraction: Annotated[float, "Share of each head that is rotated."] = 1.0
    window: Annotated[int | None, "If set, every second layer sees only this many latest tokens."] = None
    norm: Annotated[Literal["layer", "rms"], "LayerNorm or RMSNorm."] = "layer"
    norm_epsilon: Annotated[float, "Added to the variance in every norm."] = 1e-5
    post_norm: Annotated[bool, "Normalise after each residual sum, with no final norm."] = False
    parallel_block: Annotated[bool, "Attention and feed-forward read the same input."] = False
    qk_norm: Annotated[bool, "RMS-normalise each head's queries and keys."] = False
    activation: Annotated[
        Literal["gelu_tanh", "gelu", "relu", "relu_squared", "silu"], "The feed-forward non-linearity."
    ] = "gelu_tanh"
    gated: Annotated[bool, "Multiply the activation by a second projection, as in SwiGLU."] = False
    bias: Annotated[bool, "Biases in the blocks' projections."] = True
    tied: Annotated[bool, "The output layer is the token embedding."] = True
    pooler: Annotated[
        Literal["tanh", "relu", "gelu"] | None, "Activation of the layer between a text's state and its head."
    ] = None
    adapter_width: Annotated[int | None, "Bottleneck of Houlsby adapters, two in each block."] = None
    lora_rank: Annotated[int | None, "Rank of LoRA's update to each matrix of the blocks."] = None
    lora_scale: Annotated[float, "What LoRA's update is multiplied by: α over the rank."] = 2.0
    dropout: Annotated[float, "Dropout on embeddings and residual branches."] = 0.0
    attention_dropout: Annotated[float, "Dropout on attention weights; rules out the flash kernels."] = 0.0
    init: Annotated[
        Literal["gpt1", "gpt2", "zero_outputs"],
        "N(0, 0.02); the same with residual outputs over √(2·layers); or fan-in with zero outputs.",
    ] = "gpt2"
    mup_base_width: Annotated[
        int | None, "Use µP: the width at which the learning rate and initialisation apply unscaled."
    ] = None
    body: Annotated[
        Literal["transformer", "lstm", "ordered_lstm"],
        "A transformer, or ELMo's two-way LSTM with plain or ON-LSTM cells.",
    ] = "transformer"
    input: Annotated[
        Literal["table", "characters", "glyphs"],
        "A token's vector is looked up, or read by a CNN from its spelling or from its glyph.",
    ] = "table"
    word_length: Annotated[int, "Bytes of a spelling that are read, with the marks at its two ends."] = 50
    filters: Annotated[int, "Filters of the CNN that reads spellings."] = 2048
    font: Annotated[str | None, "The font file or installed family that draws glyphs when a run starts."] = (
        None
    )

    def __post_init__(self) -> None:
        require_positive(
            "model",
            self,
            "layers width heads head_width kv_heads mlp_width context vocab_size window mup_base_width "
            "rotary_base norm_epsilon encoder_layers embedding_width segment_types adapter_width lora_rank lora_scale "
            "memory",
        )
        self._check_input()
        if self.is_lstm:
            self._check_lstm()
        if self.width % self.num_heads:
            raise UserError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).")
        if self.num_heads % self.num_kv_heads:
            raise UserError(f"model.kv_heads ({self.kv_heads}) must divide the {self.num_heads} heads.")
        if self.positions == "rotary" and (self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim):
            raise UserError(
                f"Rotary positions turn pairs of values, but model.rotary_fraction={self.rotary_fraction} "
                f"of a head of {self.head_dim} is {self.rotary_dim}."
            )
        if not (0 <= self.dropout < 1 and 0 <= self.attention_dropout < 1):
            raise UserError("model.dropout and model.attention_dropout must be at least 0 and below 1.")
        if self.post_norm and self.parallel_block:
            raise UserError("model.post_norm and model.parallel_block cannot be combined.")
        if self.encoder_layers and (self.parallel_block or not self.causal):
            raise UserError(
                "With model.encoder_layers, the decoder must be causal and its blocks not parallel."
            )
        if self.tied and self.causal and self.embedding_dim != self.width:
            raise UserError("A decoder cannot tie embeddings of another width: unset model.embedding_width.")
        if self.positions == "sinusoidal" and self.embedding_dim % 2:
            raise UserError(f"Sinusoidal positions need an even width, not {self.embedding_dim}.")
        if self.positions == "relative" and self.width % 2:
            raise UserError(f"Relative positions need an even width, not {self.width}.")
        if self.memory and (self.positions != "relative" or self.encoder_layers):
            raise UserError("model.memory needs model.positions=relative, and no model.encoder_layers.")
        if self.tied and self.init == "zero_outputs":
            raise UserError("model.init=zero_outputs would zero a tied embedding: set model.tied=False.")

    def _check_input(self) -> None:
        if self.input != "table" and self.tied:
            raise UserError(
                f"model.input={self.input} has no table to tie the output layer to: set model.tied=False."
            )
        if self.input != "table" and self.scale_embedding:
            raise UserError(
                f"model.input={self.input} has no table to scale: set model.scale_embedding=False."
            )
        if (self.input == "glyphs") != bool(self.font):
            raise UserError("model.input=glyphs and model.font go together: set both or neither.")
        if self.input != "characters" and (given := self._given(_FOR_CHARACTERS)):
            raise UserError(
                f"model.{given} is for model.input=characters: set it to {getattr(ModelSettings, given)}."
            )
        if self.filters < 1 or self.filters % sum(FILTER_SHARES) or self.word_length < len(FILTER_SHARES):
            raise UserError("model.filters must be a multiple of 64, and model.word_length at least 7.")

    def _check_lstm(self) -> None:
        if given := self._given(
            tuple(field.name for field in fields(self) if field.name not in _FOR_ANY_BODY)
        ):
            raise UserError(
                f"model.{given} is for a transformer, but model.body is {self.body}: leave it out."
            )
        if self.causal or self.width % 2:
            raise UserError(
                f"model.body={self.body} reads both ways: it needs model.causal=False and an even width."
            )
        if self.body == "ordered_lstm" and self.mlp_dim % CELLS_PER_LEVEL:
            raise UserError(f"An ON-LSTM's cells, model.mlp_width, must be a multiple of {CELLS_PER_LEVEL}.")

    def _given(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if getattr(self, name) != getattr(ModelSettings, name)), None)

    @property
    def is_lstm(self) -> bool:
        return self.body != "transformer"

    @property
    def lstm_gates(self) -> int:
        return 4 * self.mlp_dim + (self.body == "ordered_lstm") * 2 * (self.mlp_dim // CELLS_PER_LEVEL)

    @property
    def filter_counts(self) -> list[int]:
        return [share * self.filters // sum(FILTER_SHARES) for share in FILTER_SHARES]

    @property
    def form_bytes(self) -> int:
        """Of a token's spelling or glyph."""
        return self.word_length if self.input == "characters" else GLYPH_SIDE**2

    @property
    def encoder(self) -> "ModelSettings":
        """The encoder half of an encoder-decoder."""
        return replace(self, layers=self.encoder_layers or 0, encoder_layers=None, causal=False, window=None)

    @property
    def embedding_dim(self) -> int:
        return self.width // 2 if self.is_lstm else self.embedding_width or self.width

    @property
    def output_dim(self) -> int:
        """Of the output layer's rows. An encoder's head brings its states to the embeddings' size first."""
        return self.width if self.causal else self.embedding_dim

    @property
    def shared_parts(self) -> tuple[str, ...]:
        """The parts of a block of which there is one for all layers."""
        parts = {"none": (), "all": ("attention", "mlp")}.get(self.shared, (self.shared,))
        return (*parts, *(f"{part}_norm" for part in parts))

    @property
    def attention_bias(self) -> bool:
        """Relative positions bring biases of their own."""
        return self.bias and self.positions != "relative"

    @property
    def segment_rows(self) -> int:
        """Of the segment embedding."""
        return 0 if self.positions == "relative" else self.segment_types or 0

    @property
    def num_heads(self) -> int:
        if self.heads:
            return self.heads
        fewest = -(-self.width // self.head_width)
        # The flash kernels want heads that are a multiple of 8 wide, and rotary positions an even width.
        unit = math.gcd(self.width, self.head_width, 8)
        return next(heads for heads in range(fewest, self.width + 1) if self.width % (heads * unit) == 0)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.num_heads

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_fraction)

    @property
    def mlp_dim(self) -> int:
        return self.mlp_width or 4 * self.width

    @property
    def vocab(self) -> int:
        if self.vocab_size is None:
            raise UserError("model.vocab_size is not known before there is a tokenizer; set it.")
        return self.vocab_size

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def mup_ratio(self) -> float:
        """How many times wider than µP's base the model is; 1 without µP."""
        return self.width / self.mup_base_width if self.mup_base_width else 1.0

    @property
    def attention_scale(self) -> float:
        # µP wants 1/d; the constant makes the two rules agree for the usual head of 64.
        return 8 / self.head_dim if self.mup_base_width else self.head_dim**-0.5

    def window_of(self, layer: int) -> int | None:
        return self.window if layer % 2 else None


@dataclass(frozen=True)
class Execution:
    """Choices that change speed, memory and rounding, but neither the mathematics nor the parameter tree."""

    platform: str = "cpu"  # "cpu", "gpu", "tpu", or "tpu-interpreter" to run the TPU kernel anywhere
    precision: Literal["float32", "bfloat16"] = "float32"
    scan: bool = False
    remat: Literal["none", "matmuls", "full"] = "none"  # "matmuls" keeps their outputs and redoes the rest
    hopper: bool = True  # or a later GPU, which cuDNN needs for its packed layout
    most_segments: int | None = None  # in any one row; without it cuDNN takes no packed rows
