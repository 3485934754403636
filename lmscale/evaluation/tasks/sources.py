"""Where a task's rows come from: the hub, local copies, or a program."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale.data.downloads import DownloadError, Repository
from lmscale.data.reading import read_lines
from lmscale.data.tables import placed_rows
from lmscale.errors import UserError
from lmscale.evaluation.task import Row, Rows, blaming

log = logging.getLogger(__name__)

# The hub keeps every data set on this branch as CONFIG/SPLIT/*.parquet, whatever its own layout.
PARQUET_BRANCH = "refs/convert/parquet"

_EXCERPT = r"\.first\d+\w*"
_USE_COPIES = "set eval.data_dir to a folder of local copies (see docs/tasks.md)"


def records(*paths: epath.Path, required: Sequence[str] = ()) -> Rows:
    return (row for path in paths for row in placed_rows(path, required))


def reshaped(
    convert: Callable[[Row], Row | list[Row]], read: Callable[[epath.Path], Rows] = records
) -> Callable[[epath.Path], Rows]:
    """A reader for files each of whose records becomes one or more rows in the hub's layout."""

    def read_converted(path: epath.Path) -> Iterator[tuple[str, Row]]:
        for place, record in read(path):
            with blaming(place):
                rows = convert(record)
            yield from ((place, row) for row in (rows if isinstance(rows, list) else [rows]))

    return read_converted


def lines(path: epath.Path) -> Iterator[str]:
    return (line.removesuffix("\n") for line in read_lines(path))


def aligned(paths: Sequence[epath.Path], *columns: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """The rows of files that belong together line by line."""
    for row in itertools.zip_longest(*columns):
        if any(cell is None for cell in row):
            raise UserError(f"{' and '.join(map(str, paths))} must have equally many rows.")
        yield row


@dataclass(frozen=True)
class Hub:
    repo: str
    test: str  # a split, or a JSONL file of the repository
    train: str | None = "train"  # None: the demonstrations are the other test rows
    config: str = "*"  # the data set has only one

    def rows(self, split: str) -> Rows:
        whole_file = split.endswith(".jsonl")
        pattern = split if whole_file else f"{self.config}/{split}/*.parquet"
        try:
            folder = Repository(self.repo, "dataset", None if whole_file else PARQUET_BRANCH).download(
                [pattern]
            )
        except DownloadError as error:
            raise UserError(
                f"Cannot download the task data {self.repo}: {error} Or {_USE_COPIES}."
            ) from error
        paths = sorted(folder.glob(pattern))
        if len({path.parent for path in paths}) != 1:
            raise UserError(f"Found no single split {pattern} in {self.repo}: {_USE_COPIES}.")
        return records(*paths)


@dataclass(frozen=True)
class Local:
    """Files under eval.data_dir. In a name, ` | ` parts alternatives and ` + ` joins aligned files."""

    folder: str
    test: str
    train: str | None = None
    read: Callable[..., Rows] = records  # gives rows in the hub's layout
    stand_ins: tuple[str, ...] = ()  # alternatives that hold other rows than the hub's split

    def find(self, data_dir: str, names: str) -> tuple[Rows, bool] | None:
        """The rows, and whether they are only an excerpt or a stand-in."""
        folder = epath.Path(data_dir).expanduser() / self.folder
        # Shortest first: a whole file is preferred to an excerpt.
        present = sorted(folder.iterdir(), key=lambda p: (len(p.name), p.name)) if folder.is_dir() else []
        by_name = {re.sub(rf"{_EXCERPT}|\.gz$", "", path.name): path for path in reversed(present)}
        for option in names.split(" | "):
            paths = [by_name[name] for name in option.split(" + ") if name in by_name]
            if len(paths) == len(option.split(" + ")):
                return self.read(*paths), option in self.stand_ins or bool(re.search(_EXCERPT, paths[0].name))
        return None


@dataclass(frozen=True)
class Published:
    hub: Hub | None  # None: its authors hand it out on request only
    local: Local
    declared_test: bool = (
        False  # lm-evaluation-harness calls the scored split its test split, whatever its name
    )

    @property
    def draws_spare(self) -> bool:
        # lm-evaluation-harness does so when a task declares no test split, and so scores another.
        return not (self.declared_test or self.hub is None or self.hub.test.startswith("test"))

    def test(self, data_dir: str | None) -> tuple[Rows, str]:
        if data_dir is None and self.hub:
            return self.hub.rows(self.hub.test), ""
        wanted = self._wanted(self.local.test)
        if data_dir is None:
            raise UserError(f"{wanted} cannot be downloaded. Get it from its authors, and {_USE_COPIES}.")
        if not (found := self.local.find(data_dir, self.local.test)):
            raise UserError(f"eval.data_dir: {data_dir} lacks {wanted}, plain or .gz (see docs/tasks.md).")
        rows, partial = found
        if partial:
            log.warning(
                "%s holds only an excerpt of %s, or a stand-in: its scores are labelled so.", data_dir, wanted
            )
        return rows, "excerpt" if partial else ""

    def train(self, data_dir: str | None) -> tuple[Rows | None, str]:
        if self.local.train is None:
            return None, ""
        if data_dir is None:
            return self.hub.rows(self.hub.train) if self.hub and self.hub.train else None, ""
        wanted = self._wanted(self.local.train)
        if not (found := self.local.find(data_dir, self.local.train)):
            log.warning("%s lacks %s, so the demonstrations are other test items.", data_dir, wanted)
            return None, "test_demonstrations"
        rows, partial = found
        if partial:
            log.info("%s holds only an excerpt of %s, or a stand-in, to demonstrate with.", data_dir, wanted)
        return rows, "other_demonstrations" if partial else ""

    def _wanted(self, names: str) -> str:
        return f"{self.local.folder}/{names.split(' | ')[0].replace(' + ', ' and ')}"


@dataclass(frozen=True)
class Generated:
    make: Callable[[], Iterable[Row]]
    draws_spare = False

    def test(self, data_dir: str | None) -> tuple[Rows, str]:
        return ((f"generated row {number}", row) for number, row in enumerate(self.make(), 1)), ""

    def train(self, data_dir: str | None) -> tuple[None, str]:
        return None, ""
