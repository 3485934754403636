"""What users can set about an evaluation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.errors import UserError


@dataclass(frozen=True)
class EvalSettings:
    tasks: Annotated[tuple[str, ...], "task names, group names or paths of task files"] = ()
    shots: Annotated[tuple[int, ...], "numbers of demonstrations; each task is scored with each"] = (0, 1, 5)
    limit: Annotated[int | None, "score only the first N items of each task"] = None
    protocol: Annotated[Literal["gpt3", "harness"], "follow the GPT-3 paper or lm-evaluation-harness"] = (
        "gpt3"
    )
    data_dir: Annotated[str | None, "folder of local copies of the task data; nothing is then downloaded"] = (
        None
    )
    seed: Annotated[int, "seed for drawing demonstrations; 1234 is lm-evaluation-harness's"] = 1234
    seeds: Annotated[int, "how many seeds to try, counting up from `seed`; their spread is reported"] = 1
    demonstrations: Annotated[
        Literal["redrawn", "fixed"], "draw demonstrations afresh for each item, or once for each seed"
    ] = "redrawn"
    draw_from: Annotated[
        Literal["train", "test"],
        "draw demonstrations from the task's usual split, or from the other test items",
    ] = "train"
    description: Annotated[bool, "start each prompt with the task's description, if it has one"] = True
    template: Annotated[
        str | None, "prompt for a JSONL or CSV task file, such as 'Q: {question}\\nA: {answer}'"
    ] = None
    stride: Annotated[int | None, "tokens between the windows of a perplexity task; default: the context"] = (
        None
    )
    contamination: Annotated[bool, "also score the items that share no n-gram with the training text"] = False
    start_token: Annotated[bool, "put the start token before every prompt"] = False
    every: Annotated[int | None, "also evaluate during training, every N steps"] = None

    def __post_init__(self) -> None:
        if not self.shots or min(self.shots) < 0:
            raise UserError(f"eval.shots must be counts of zero or more, such as 0,1,5; got {self.shots}.")
        for name in ("limit", "seeds", "stride", "every"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise UserError(f"eval.{name} must be at least 1; got {value}.")
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UserError(f"eval.{name} must be {' or '.join(allowed)}; got {getattr(self, name)!r}.")


_CHOICES = {
    "protocol": ("gpt3", "harness"),
    "demonstrations": ("redrawn", "fixed"),
    "draw_from": ("train", "test"),
}
