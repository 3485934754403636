"""WikiText as JSONL with an article a record: python experiments/encoder_objectives/articles.py IN.gz OUT.jsonl"""

import gzip
import json
import pathlib
import re
import sys

if __name__ == "__main__":
    text = gzip.decompress(pathlib.Path(sys.argv[1]).read_bytes()).decode()
    articles = re.split(r"\n(?= \n = [^=].* = \n \n)", text)
    # These would be three pieces each, which give one another away.
    plain = (re.sub(r" @(.)@ ", r"\1", article).replace("<unk>", "unk") for article in articles)
    pathlib.Path(sys.argv[2]).write_text("".join(json.dumps({"text": article}) + "\n" for article in plain))
