"""What text to train on, and how to clean, split and tokenize it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from lmscale.errors import UserError

# Of the tokenizers that are trained.
_LEAST_PIECES = {"sentencepiece": 259, "wordpiece": 256, "bpe": 261, "words": 517, "characters": 517}
UNIT_SETTINGS = {"phrase": "data.phrases", "entity": "data.entities"}


@dataclass(frozen=True)
class CleaningSettings:
    keep_field: Annotated[
        str | None, "Keep only records in which this field, such as karma, is high enough."
    ] = None
    keep_minimum: Annotated[float, "The least value of keep_field that is kept."] = 3.0
    drop_hosts: Annotated[tuple[str, ...], "Drop records from these hosts and their subdomains."] = ()
    url_field: Annotated[str, "The field that holds a record's address, for drop_hosts."] = "url"
    drop_duplicates: Annotated[bool, "Keep only the first copy of each document in a source."] = False

    def __post_init__(self) -> None:
        if isinstance(self.drop_hosts, str) or not all(host.strip() for host in self.drop_hosts):
            raise UserError(f"data.clean.drop_hosts must be a list of host names, not {self.drop_hosts!r}.")
        if self.keep_field is None and self.keep_minimum != CleaningSettings.keep_minimum:
            raise UserError("data.clean.keep_minimum needs data.clean.keep_field, the field to compare.")


@dataclass(frozen=True)
class DataSettings:
    source: Annotated[
        str | None,
        "builtin, a file, folder or glob, hf://datasets/..., tfds:NAME, or a mixture like 3:web,1:books.",
    ] = None
    documents: Annotated[Literal["file", "paragraph", "line"], "What a document is in plain text."] = "file"
    data_dir: Annotated[str | None, "Where tfds: data sets were prepared; by default TFDS's own folder."] = (
        None
    )
    text_field: Annotated[str, "The field of a record that holds its text."] = "text"
    tokenizer: Annotated[
        str,
        "sentencepiece, wordpiece, bpe, words or characters (trained on the corpus), bytes, a Hugging Face name "
        "or folder, or a run's folder.",
    ] = "sentencepiece"
    vocab_size: Annotated[int, "How many pieces a tokenizer is trained to have."] = 32000
    cased: Annotated[bool, "Keep letter case and accents, which wordpiece otherwise removes."] = False
    validation_share: Annotated[float, "The share of documents held out for validation."] = 0.05
    validation_max_mb: Annotated[float, "The share is lowered to hold out at most this many MB of text."] = (
        100.0
    )
    validation_source: Annotated[
        str | None, "Validate on this text, and hold out no share of the source."
    ] = None
    phrases: Annotated[
        str | None, "For phrase masking: mined, a file with one a line, or field:NAME of each record."
    ] = None
    entities: Annotated[
        str | None, "For entity masking: capitals, a file with one a line, or field:NAME of each record."
    ] = None
    clean: Annotated[CleaningSettings, "WebText-style filters."] = field(default_factory=CleaningSettings)

    def __post_init__(self) -> None:
        if self.documents not in ("file", "paragraph", "line"):
            raise UserError(f"data.documents must be file, paragraph or line, not {self.documents!r}.")
        if not 0 < self.validation_share <= 0.5:
            raise UserError(
                f"data.validation_share must be above 0 and at most 0.5, not {self.validation_share}."
            )
        if not self.validation_max_mb > 0:
            raise UserError(f"data.validation_max_mb must be above 0, not {self.validation_max_mb}.")
        if self.cased and self.tokenizer != "wordpiece":
            raise UserError("data.cased applies only to data.tokenizer=wordpiece. Set data.cased=False.")
        if self.phrases == "capitals" or self.entities == "mined":
            raise UserError("Phrases are mined and entities are found by capitals, not the other way round.")
        if self.trains_tokenizer and not _LEAST_PIECES[self.tokenizer] <= self.vocab_size <= 2**20:
            raise UserError(
                f"data.vocab_size must be from {_LEAST_PIECES[self.tokenizer]} to {2**20:,}, not {self.vocab_size}. "
                "For a smaller one, set data.tokenizer=bytes."
            )

    @property
    def trains_tokenizer(self) -> bool:
        return self.tokenizer in _LEAST_PIECES

    @property
    def units(self) -> dict[str, str]:
        """Where each kind of unit that is asked for comes from."""
        return {kind: way for kind, way in (("phrase", self.phrases), ("entity", self.entities)) if way}

    @property
    def unit_fields(self) -> dict[str, str]:
        return {
            kind: way.removeprefix("field:") for kind, way in self.units.items() if way.startswith("field:")
        }

    @property
    def lexicons(self) -> dict[str, str]:
        found = {kind: way for kind, way in self.units.items() if way not in ("mined", "capitals")}
        return {kind: path for kind, path in found.items() if kind not in self.unit_fields}
