"""One task at one number of shots and one seed: its prompts, its per-item records, and their file."""

import functools
import gzip
import hashlib
import itertools
import json
import pathlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from etils import epath

from lmscale import files
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.methods import Perplexity
from lmscale.evaluation.prompts import Draft, Fitted, Pool, fit
from lmscale.evaluation.shelf import Shelf
from lmscale.evaluation.task import Form, Item, Record

# What one call of the model gets: enough to share prefixes, little enough to bound memory.
CHUNK_ITEMS = 2500
CHUNK_CHARACTERS = 2**23


@dataclass(frozen=True, eq=False)
class Trial:
    task: str
    form: Form
    items: Shelf[Item]
    pool: Pool
    shots: int
    seed: int
    fixed: bool
    spare: bool  # see Data.draws_spare
    drop: bool  # see prompts.fit

    def _drafts(self) -> Iterator[list[Draft]]:
        chunk, size = [], 0
        for item, shown in self.pool.draw(self.items, self.shots, self.seed, self.fixed, self.spare):
            chunk.append(Draft(self.form, item, shown))
            size += len(item.question) + sum(map(len, shown))
            if len(chunk) == CHUNK_ITEMS or size >= CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def chunks(self, model: LanguageModel | None) -> Iterator[list[Fitted]]:
        """The prompts, fitted to the model's context if there is a model."""
        for chunk in self._drafts():
            if model is None or isinstance(self.form.method, Perplexity):
                yield [Fitted(draft.prompt(), self.shots, truncated=False) for draft in chunk]
            else:
                yield fit(model, chunk, self.drop)

    def records(self, model: LanguageModel) -> Iterator[Record]:
        numbers = itertools.count()
        for chunk in self.chunks(model):
            results = self.form.method.run(model, [fitted.prompt for fitted in chunk])
            for fitted, result in zip(chunk, results, strict=True):
                yield self._record(next(numbers), fitted, result)

    def _record(self, number: int, fitted: Fitted, result: Record) -> Record:
        item, measures = fitted.prompt.item, result.pop("measures")
        combined = {metric.name: metric.combine for metric in self.form.method.metrics if metric.combine}
        return {
            "item": number,
            "prompt": fitted.prompt.prefix + item.question,
            **({} if item.ending is None else {"ending": item.ending}),
            "shots_used": fitted.shots_used,
            "truncated": fitted.truncated,
            **result,
            "answers": list(item.answers),
            "metrics": measures
            | {name: combine(np.array(measures[name])) for name, combine in combined.items()},
            "counts": {name: measures[name] for name in combined},
        }

    def file_name(self, model_fingerprint: str) -> str:
        """Holds a fingerprint of all that the records depend on, so a file of this name is never stale."""
        form, drawing = self.form, [self.shots, self.seed, self.fixed, self.spare, self.drop]
        prompts = [self.items.fingerprint, self.pool.fingerprint, form.description, form.separator, drawing]
        key = files.fingerprint([model_fingerprint, _code_fingerprint(), repr(form.method), prompts])
        return f"evals/{self.task}-{self.shots}shot-seed{self.seed}-{key}.jsonl.gz"


@functools.cache
def _code_fingerprint() -> str:
    """A corrected metric or scorer must not inherit the numbers of the faulty one."""
    package = pathlib.Path(__file__).parent.parent
    patterns = ("evaluation/**/*.py", "models/*.py", "hub/**/*.py", "data/*tokenizer*.py", "data/framing.py")
    sources = sorted(source for pattern in patterns for source in package.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def saving(records: Iterable[Record], path: epath.Path) -> Iterator[Record]:
    """Passes the records on. The file appears only once it holds them all."""
    with files.writing(path) as raw, gzip.GzipFile("", "wb", 6, raw, mtime=0) as stream:
        for record in records:
            stream.write(json.dumps(record).encode() + b"\n")
            yield record


def read_records(path: epath.Path) -> Iterator[Record]:
    with path.open("rb") as raw, gzip.open(raw) as stream:
        yield from map(json.loads, stream)
