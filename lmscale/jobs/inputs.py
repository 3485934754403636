"""What jobs read: a corpus that all hosts share, and the paths on this machine that a cluster would need."""

import functools
import glob
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from etils import epath

from lmscale import files
from lmscale.data import sources
from lmscale.data.corpus import Corpus, prepare_corpus
from lmscale.data.settings import DataSettings
from lmscale.data.tokenizer import Tokenizer
from lmscale.evaluation import tasks
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.tasks.user import is_user_task
from lmscale.parallel import hosts

T = TypeVar("T")


def shared_corpus(data: DataSettings, workdir: epath.Path, tokenizer: Tokenizer | None = None) -> Corpus:
    return shared(functools.partial(prepare_corpus, tokenizer=tokenizer), data, workdir)


def shared(prepare: Callable[..., T], data: Any, workdir: epath.Path) -> T:
    """A cluster's machines come and go, so there one host tokenizes into the workdir, which all can read."""
    if jax.process_count() == 1 and not files.is_remote(workdir):
        return prepare(data)
    hosts.from_primary(lambda: prepare(data, workdir / "tokens") is None)
    hosts.doing("reading the tokens", may_take_long=True)
    return prepare(data, workdir / "tokens")


def corpus_inputs(data: DataSettings) -> list[str]:
    """The paths on this machine that a corpus is read from."""
    corpora = [name for name, _ in sources.parse_mixture(data.source)]
    named = [*corpora, data.validation_source, data.data_dir, *data.lexicons.values()]
    return local(named) + existing([data.tokenizer])


def eval_inputs(settings: EvalSettings) -> list[str]:
    """The same for few-shot tasks. It refuses a misspelt name."""
    tasks.resolve(settings)
    return local([settings.data_dir, *filter(is_user_task, map(str.strip, settings.tasks))])


def local(names: Iterable[str | None]) -> list[str]:
    """Those that must be paths on this machine, whether or not they are there."""
    named = (name for name in names if name and name != "builtin" and not name.startswith("tfds:"))
    return [name for name in named if not files.is_remote(name)]


def existing(names: Iterable[str | None]) -> list[str]:
    """Of names that may instead be a hub's or the system's, those that are paths here."""
    return [name for name in names if name and glob.glob(os.path.expanduser(name))]
