"""Where a task's rows come from: the hub, local copies, or a program."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from etils import epath

from lmscale.data.tables import read_rows
from lmscale.errors import UserError
from lmscale.evaluation.task import Row, blaming

log = logging.getLogger(__name__)

Rows = Iterable[tuple[str, Row]]

# The hub keeps every data set on this branch as CONFIG/SPLIT/*.parquet, whatever its own layout.
PARQUET_BRANCH = "refs/convert/parquet"


def records(*paths: epath.Path) -> Rows:
    return ((f"{path}, line {row.line}", row.fields) for path in paths for row in read_rows(path))


def reshaped(convert: Callable[[Row], Iterable[Row]]) -> Callable[[epath.Path], Rows]:
    """A reader for files each of whose records becomes some rows in the hub's layout."""

    def read(path: epath.Path) -> Iterator[tuple[str, Row]]:
        for place, record in records(path):
            with blaming(place):
                rows = list(convert(record))
            yield from ((place, row) for row in rows)

    return read


@dataclass(frozen=True)
class Hub:
    repo: str
    test: str
    train: str | None = "train"  # None: the demonstrations are the other test rows
    config: str = "*"  # the data set has only one

    def rows(self, split: str) -> Rows:
        import huggingface_hub

        whole_file = split.endswith(".jsonl")
        pattern = split if whole_file else f"{self.config}/{split}/*.parquet"
        fix = "Check the network, or set eval.data_dir to a folder of local copies (see docs/tasks.md)."
        try:
            folder = huggingface_hub.snapshot_download(
                self.repo,
                repo_type="dataset",
                revision=None if whole_file else PARQUET_BRANCH,
                allow_patterns=pattern,
            )
        except Exception as error:  # its own errors and its HTTP library's have no common base
            raise UserError(f"Cannot download {self.repo} ({type(error).__name__}). {fix}") from error
        paths = sorted(epath.Path(folder).glob(pattern))
        if len({path.parent for path in paths}) != 1:
            raise UserError(f"Found no single split {pattern} in {self.repo}. {fix}")
        return records(*paths)


@dataclass(frozen=True)
class Local:
    """The files as their authors publish them. A name with spaces stands for several aligned files."""

    folder: str
    test: str
    train: str | None = None
    read: Callable[..., Rows] = records  # gives rows in the hub's layout


@dataclass(frozen=True)
class Published:
    hub: Hub
    local: Local

    @property
    def draws_spare(self) -> bool:
        # lm-evaluation-harness does so when a task declares no test split, and so scores another.
        return not self.hub.test.startswith("test")

    def test_rows(self, data_dir: str | None) -> Rows:
        return self._rows(data_dir, self.hub.test, self.local.test, "")

    def train_rows(self, data_dir: str | None) -> Rows | None:
        if self.hub.train is None or self.local.train is None:
            return None
        fix = " It holds the demonstrations: without it, set eval.shots=0 or eval.draw_from=test."
        return self._rows(data_dir, self.hub.train, self.local.train, fix)

    def _rows(self, data_dir: str | None, split: str, names: str, fix: str) -> Rows:
        if data_dir is None:
            return self.hub.rows(split)
        folder = epath.Path(data_dir).expanduser() / self.local.folder
        options = [_find_all(folder, option.split()) for option in names.split(" | ")]
        if paths := next(filter(None, options), None):
            return self.local.read(*paths)
        wanted = names.split(" | ")[0].replace(" ", " and ")
        raise UserError(f"eval.data_dir: {folder} lacks {wanted} (plain or .gz).{fix}")


def _find_all(folder: epath.Path, names: Sequence[str]) -> list[epath.Path]:
    """These files, or none. Each may be gzipped, or an excerpt marked `.firstN`; a whole file is preferred."""
    present = (
        sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)) if folder.is_dir() else []
    )
    found = []
    for name in names:
        matches = [path for path in present if re.sub(r"\.first\d+\w*|\.gz$", "", path.name) == name]
        if not matches:
            return []
        found.append(matches[0])
    if ".first" in found[0].name:
        log.info("%s is an excerpt, so scores may differ from those on the whole file.", found[0])
    return found


@dataclass(frozen=True)
class Generated:
    make: Callable[[], Sequence[Row]]
    draws_spare = False

    def test_rows(self, data_dir: str | None) -> Rows:
        return ((f"generated row {number}", row) for number, row in enumerate(self.make(), 1))

    def train_rows(self, data_dir: str | None) -> None:
        return None
