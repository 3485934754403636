"""Files of word pairs with ratings, and of analogies."""

import re
from collections.abc import Iterator, Sequence

from etils import epath

from lmscale.data.cells import field_key
from lmscale.data.delimited import HEADER_SEARCH_LINES, split_line
from lmscale.data.numbers import parse_numbers
from lmscale.data.reading import read_lines
from lmscale.errors import UserError

Line = tuple[str, list[str]]  # its place and cells

_NUMBER = re.compile(r"[-+−]?([0-9]++([.,][0-9]++)?|[.,][0-9]++)([eE][-+]?[0-9]+)?")
_WORD_COLUMN = re.compile(r"(word|term) ?[1-4a-d]|(first|second) word")
_RATING_COLUMN = re.compile(r"simlex999|human \(mean\)|score|rating|sim(ilarity)?|mean")


def read_items(path: epath.Path) -> tuple[list[list[str]], list[float]]:
    """Two words a line and their ratings, or four words a line and no ratings."""
    lines = _below_header(list(_lines(path)))
    if not lines:
        raise UserError(f"{path} holds neither word pairs nor analogies.")
    is_rated = any(_is_rated(cells) for _, cells in lines)
    width, form = (3, "two words and a rating") if is_rated else (4, "four words")
    for place, cells in lines:
        if len(cells) != width or not all(cells):
            raise UserError(
                f"{place}: expected {form}, but found {str(cells)[:200]}. A # makes a line a comment."
            )
    if is_rated:
        ratings = parse_numbers([cells[2] for _, cells in lines], [place for place, _ in lines])
        return [cells[:2] for _, cells in lines], ratings
    if all(_NUMBER.fullmatch(cells[3]) for _, cells in lines):
        raise UserError(
            f"From {lines[0][0]} on, ratings seem to be in the fourth column. "
            "Name the columns word1, word2 and score in a header row."
        )
    return [cells for _, cells in lines], []


def _is_rated(cells: Sequence[str]) -> bool:
    return len(cells) > 2 and bool(_NUMBER.fullmatch(cells[2]))


def _below_header(lines: Sequence[Line]) -> Sequence[Line]:
    """With only the columns that the header, if there is one, names as words and as the rating."""
    for index, (place, cells) in enumerate(lines[:HEADER_SEARCH_LINES]):
        if any(map(_NUMBER.fullmatch, cells[:3])):
            break
        keys, rest = list(map(field_key, cells)), lines[index + 1 :]
        words = sorted((n for n, key in enumerate(keys) if _WORD_COLUMN.fullmatch(key)), key=keys.__getitem__)
        if len(words) == 2:
            others = [n for n, key in enumerate(keys) if key and n not in words]
            ratings = [n for n in others if _RATING_COLUMN.fullmatch(keys[n])] or others
            if len(ratings) != 1:
                raise UserError(f"{place}: cannot tell which column holds the rating. Name it score.")
            words += ratings
        if len(words) > 2:
            return [
                (own, [row[n] for n in words] if max(words) < len(row) <= len(keys) else row)
                for own, row in rest
            ]
        if sum("word" in key for key in keys) > 1 and any(_is_rated(row) for _, row in rest):
            return rest
    return lines


def _lines(path: epath.Path) -> Iterator[Line]:
    """Without empty lines, comments and the analogies' section names."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip(",;\t \n") and not line.lstrip().lstrip('"').startswith(("#", ":")):
            marks = [mark for mark in "\t;," if line.count(mark) > 1 and mark in line.strip().rstrip(mark)]
            spaced = " ".join(line.split()).rstrip(",; ")
            cells = split_line(line, marks[0]) if marks else split_line(spaced, " ")
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield f"{path}, line {number}", cells
