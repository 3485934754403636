"""Writes the sentiment study's prompts: python prompts.py SST2_FOLDER OUTPUT_FOLDER"""

import sys

from etils import epath

from lmscale import files
from lmscale.data.tables import read_rows
from lmscale.data.tokenizer import find_tokenizer

WORDS, MOST_TOKENS = 3, 5  # every episode is padded to the longest prompt


def main(source: epath.Path, output: epath.Path) -> None:
    tokenizer = find_tokenizer("distilbert/distilgpt2")
    for split in ("train", "dev"):
        (path,) = source.glob(f"{split}*.tsv*")
        sentences = (row.fields["sentence"].split() for row in read_rows(path, ["sentence"]))
        openings = sorted({" ".join(words[:WORDS]) for words in sentences if len(words) > 2 * WORDS})
        kept = [
            text
            for text, ids in zip(openings, tokenizer.encode(openings), strict=True)
            if len(ids) <= MOST_TOKENS
        ]
        files.write_atomically(output / f"{split}.txt", "".join(f"{text}\n" for text in kept))
        print(f"{split}: {len(kept):,} prompts")


if __name__ == "__main__":
    main(*map(epath.Path, sys.argv[1:]))
