import json
import random

import pytest

from lmscale.data.corpus import DataSettings, prepare_corpus


@pytest.fixture
def texts():
    """Makes different one-line documents, the same on every call."""

    def make(count, name="doc", words=12):
        rng = random.Random(name)
        vocabulary = ["".join(rng.choices("abcdefghé", k=rng.randint(2, 7))) for _ in range(200)]
        return [f"{name} {number} " + " ".join(rng.choices(vocabulary, k=words)) for number in range(count)]

    return make


@pytest.fixture
def jsonl(tmp_path):
    def write(name, records):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = [{"text": record} if isinstance(record, str) else record for record in records]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def prepare(tmp_path):
    def corpus(source, **settings):
        settings = DataSettings(str(source), **({"tokenizer": "bytes"} | settings))
        return prepare_corpus(settings, tmp_path / ".store")

    return corpus


@pytest.fixture
def sides():
    """A corpus's training and validation documents, decoded."""

    def decode(corpus):
        return [
            [corpus.tokenizer.decode(ids) for stream in streams for ids in stream.documents()]
            for streams in (corpus.train, corpus.validation)
        ]

    return decode


@pytest.fixture
def all_texts(prepare, sides):
    def read(source, **settings):
        train, validation = sides(prepare(source, **settings))
        return sorted(train + validation)

    return read


@pytest.fixture
def word_tokenizer(tmp_path):
    """Writes a Hugging Face folder whose tokenizer gives the word `wN` the id N."""
    import tokenizers

    def write(size, end="w0"):
        model = tokenizers.models.WordLevel({f"w{token}": token for token in range(size)}, "w1")
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        folder = tmp_path / "words"
        folder.mkdir(exist_ok=True)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
        return str(folder)

    return write
