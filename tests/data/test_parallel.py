import gzip
import itertools
import json

import numpy as np
import pytest

from lmscale.data.parallel_corpus import prepare_pairs
from lmscale.data.parallel_text import ParallelSettings, ParallelText
from lmscale.errors import UserError

PAIRS = [('"Yes, he said.', "« Oui », dit-il."), ("A cat; a dog", "Un chat ; un chien"), ("No", "Non")]


def read(folder, files, columns=("source", "target")):
    for name, text in files.items():
        (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return list(ParallelText.find(",".join(str(folder / name) for name in files), columns))


def test_two_files_and_tables_give_the_same_pairs_however_they_are_saved(tmp_path):
    english, french = zip(*PAIRS, strict=True)
    files = {"a.en.gz": "\ufeff" + "\r\n\r\n".join(english), "a.fr": "\n\n".join(french) + "\n\n\n"}
    assert read(tmp_path, files) == PAIRS
    table = "My corpus\nTarget\tSource\n" + "".join(f"{fr}\t{en}\n" for en, fr in PAIRS)
    assert read(tmp_path, {"a,b.tsv": table}) == PAIRS
    nested = "\n".join(json.dumps({"translation": {"en": en, "fr": fr}}) for en, fr in PAIRS)
    assert read(tmp_path, {"a.jsonl": nested}, ("translation.en", "translation.fr")) == PAIRS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.en": "one\ntwo\n", "a.fr": "un\n"}, r"a\.en, line 2: .*a\.fr has ended"),
        ({"a.en": "one\n"}, "not parallel text"),
        ({"a.csv": "en,fr\none,un\n"}, r"data\.columns"),
        ({"a.jsonl": '{"source": "one", "target": null}'}, "line 1: target must be text"),
    ],
)
def test_bad_input_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    rows = [f"{'s' * (n % 23)}{n},{'t' * (n % 31)}{n}\n" for n in range(600)]
    (folder / "train.csv").write_text("source,target\n" + "".join(rows * 2) + "alone,\n")
    (folder / "test.csv").write_text("source,target\n" + "".join(rows[:50]))
    return prepare_pairs(
        ParallelSettings(str(folder / "train.csv"), test_source=str(folder / "test.csv"), tokenizer="bytes")
    )


def test_no_held_out_source_is_trained_on_and_every_other_pair_is(corpus):
    def sources(pairs):
        texts = [[corpus.tokenizer.decode(side) for side in pairs[index]] for index in range(len(pairs))]
        assert all(source.lstrip("s") == target.lstrip("t") for source, target in texts)
        return {source for source, _ in texts}

    train, held_out = sources(corpus.train), sources(corpus.validation) | {text for text, _ in corpus.test}
    assert not train & held_out
    assert len(train | held_out) == 600
    assert 30 < len(corpus.validation) < 100


def test_packs_hold_each_pair_that_fits_once_and_leave_no_room_for_the_next(corpus):
    sizes = np.array([[len(side) + 2 for side in corpus.train[index]] for index in range(len(corpus.train))])
    packs = corpus.train.packs(32, overhead=2)
    rows = [packs[row] for row in range(len(packs))]
    assert (
        sorted(np.concatenate(rows)) == np.flatnonzero(sizes.max(1) <= 32).tolist() != list(range(len(sizes)))
    )
    assert all(sizes[row].sum(0).max() <= 32 for row in rows)
    assert all(sizes[[*row, later[0]]].sum(0).max() > 32 for row, later in itertools.pairwise(rows))
