"""Which task a model is fine-tuned on, and where its examples are."""

from dataclasses import dataclass, field, fields
from typing import Annotated

from lmscale.errors import UserError, require_positive


@dataclass(frozen=True)
class FileSettings:
    data_dir: Annotated[
        str | None, "Folder with a published task's files; by default they are downloaded."
    ] = None
    train: Annotated[str | None, "File of examples to learn from."] = None
    dev: Annotated[
        str | None, "File of examples that choose the best weights; by default a tenth of `train`."
    ] = None
    test: Annotated[str | None, "File of examples that are scored once, with the chosen weights."] = None
    predict: Annotated[str | None, "File of examples to write predictions for; it needs no labels."] = None


@dataclass(frozen=True)
class ColumnSettings:
    text: Annotated[
        str | None, "Column of the text, question or words; guessed from its name by default."
    ] = None
    pair: Annotated[str | None, "Column of a pair's second text, or of a span's passage."] = None
    label: Annotated[str | None, "Column of what is to be predicted."] = None
    choices: Annotated[
        tuple[str, ...], "Columns of a choice's candidates, or one that holds their list."
    ] = ()

    def __post_init__(self) -> None:
        if self.pair and not self.text:
            raise UserError("columns.pair names the second text: name the first too, with columns.text.")


@dataclass(frozen=True)
class TaskSettings:
    task: Annotated[
        str,
        "A published task, such as mrpc, or for your own files classes, number, tags, span, choice or text.",
    ] = "classes"
    files: FileSettings = field(default_factory=FileSettings)
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    labels: Annotated[
        tuple[str, ...], "Names of the classes or tags, in the order of the head's outputs."
    ] = ()
    metric: Annotated[
        str | None, "The headline metric, which chooses the weights; by default the task's."
    ] = None
    limit: Annotated[int | None, "Train on this many examples: a random sample, the same for every seed."] = (
        None
    )
    dev_limit: Annotated[int | None, "Score such a sample of each dev set."] = None
    both_orders: Annotated[
        bool | None, "Read a pair in both orders and add the states, as GPT-1 does; by default for decoders."
    ] = None
    stride: Annotated[int | None, "Tokens between the starts of a passage's windows; 128 by default."] = None
    unanswerable: Annotated[bool | None, "A span may be empty; by default if an example has no answer."] = (
        None
    )
    answer_tokens: Annotated[
        int | None, "Most tokens of an answer; by default 30 for a span and 128 for generated text."
    ] = None

    def __post_init__(self) -> None:
        require_positive("config", self, "limit dev_limit stride answer_tokens")

    @property
    def task_settings(self) -> "TaskSettings":
        """Without what a job has added, so that runs on the same task can share its examples."""
        return TaskSettings(**{own.name: getattr(self, own.name) for own in fields(TaskSettings)})


# A shape takes those of these settings for which it has a field.
SHAPE_OPTIONS = ("both_orders", "stride", "unanswerable", "answer_tokens")
