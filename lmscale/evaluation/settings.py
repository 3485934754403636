"""What users can set about an evaluation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.errors import UserError, require_positive


@dataclass(frozen=True)
class EvalSettings:
    tasks: Annotated[tuple[str, ...], "Task names, group names or paths of task files."] = ()
    shots: Annotated[tuple[int, ...], "Numbers of demonstrations; each task is scored with each."] = (0, 1, 5)
    limit: Annotated[int | None, "Score only the first N items of each task."] = None
    protocol: Annotated[Literal["gpt3", "harness"], "Follow GPT-3's paper or lm-evaluation-harness."] = "gpt3"
    data_dir: Annotated[
        str | None, "A folder of local copies of the task data; nothing is then downloaded."
    ] = None
    seed: Annotated[int, "The seed for drawing demonstrations; 1234 is lm-evaluation-harness's."] = 1234
    seeds: Annotated[int, "How many seeds to try, counting up from `seed`; their spread is reported."] = 1
    demonstrations: Annotated[
        Literal["redrawn", "fixed"], "Draw demonstrations afresh for each item, or once for each seed."
    ] = "redrawn"
    draw_from: Annotated[
        Literal["train", "test"], "Draw demonstrations from the task's usual split, or from other test items."
    ] = "train"
    description: Annotated[bool, "Start each prompt with the task's description, if it has one."] = True
    template: Annotated[str | None, "The prompt of a task file, such as `Q: {question}\\nA: {answer}`."] = (
        None
    )
    stride: Annotated[
        int | None, "Tokens between the windows of a perplexity task; by default the context."
    ] = None
    contamination: Annotated[bool, "Also score the items that share no n-gram with the training text."] = (
        False
    )
    start_token: Annotated[bool, "Put the start token before every prompt."] = False
    every: Annotated[int | None, "Also evaluate during training, every N steps."] = None

    def __post_init__(self) -> None:
        if not self.shots or min(self.shots) < 0:
            raise UserError(f"eval.shots must be counts of zero or more, such as 0,1,5; got {self.shots}.")
        if self.seed < 0:  # Python's generator ignores the sign, so two of the seeds could be one
            raise UserError(f"eval.seed must be 0 or more, not {self.seed}.")
        require_positive("eval", self, "limit seeds stride every")
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UserError(f"eval.{name} must be {' or '.join(allowed)}; got {getattr(self, name)!r}.")


_CHOICES = {
    "protocol": ("gpt3", "harness"),
    "demonstrations": ("redrawn", "fixed"),
    "draw_from": ("train", "test"),
}
