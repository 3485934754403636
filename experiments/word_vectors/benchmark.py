"""lmscale's word vectors beside gensim's, on the same words with the same settings.

python -m experiments.word_vectors.benchmark TEXT DATA [--methods skipgram,cbow,fasttext] [--epochs 5]
"""

import argparse
import itertools
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
from etils import epath
from gensim.models import FastText, KeyedVectors, Word2Vec

from lmscale import results
from lmscale.data.corpus import prepare_corpus
from lmscale.word_vectors.benchmarks import load_benchmarks
from lmscale.word_vectors.settings import WordDataSettings, WordEvalSettings
from lmscale.word_vectors.vectors import WordVectors
from lmscale.word_vectors.vocabulary import Vocabulary, word_tokenizer

# gensim's defaults, with the rates of word2vec's and fastText's own code.
SHARED = {"width": 100, "window": 5, "negatives": 5, "subsample": 1e-3, "noise_power": 0.75}
RATES = {"skipgram": 0.025, "cbow": 0.05, "fasttext": 0.05}
SENTENCE = 1000


def write_words(text: str, path: pathlib.Path) -> int:
    """The words that lmscale trains on, for gensim. Returns the text's length, by which both are timed."""
    data = WordDataSettings(source=text)
    tokenizer = word_tokenizer(data)
    corpus = prepare_corpus(data, None, tokenizer)
    vocabulary = Vocabulary.of(corpus, tokenizer, data.min_count)
    words = np.array(vocabulary.words, object)
    with path.open("w", encoding="utf-8") as file:
        for document in corpus.train[0].documents():
            for start in range(0, len(document), SENTENCE):
                ids = vocabulary.ids[document[start : start + SENTENCE]]
                print(" ".join(words[ids[ids >= 0]]), file=file)
    return corpus.train_tokens


def train_ours(text: str, method: str, epochs: int, workdir: pathlib.Path) -> tuple[KeyedVectors, float, str]:
    """Through the command line. Training is timed as in metrics.jsonl: without compiling and validating."""
    settings = {f"objective.{name}": value for name, value in (SHARED | {"epochs": epochs}).items()}
    settings |= {"data.source": text, "optimizer.learning_rate": RATES[method]}
    command = [sys.executable, "-m", "lmscale", f"--config=word_vectors.py:{method}", f"--workdir={workdir}"]
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [*command, *(f"--config.{k}={v}" for k, v in settings.items())], check=True, stdout=sys.stderr
    )
    wall, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    lines = results.read_metrics(epath.Path(workdir / method))
    seconds = sum((b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in itertools.pairwise(lines))
    vectors = KeyedVectors.load_word2vec_format(workdir / method / "vectors.bin", binary=True)
    cost = f"{wall:.0f} s, {sum(after[:2]) - sum(before[:2]):.0f} core-s"
    return vectors, (lines[-1]["tokens"] - lines[0]["tokens"]) / seconds, cost


def train_gensim(
    path: pathlib.Path, length: int, method: str, epochs: int
) -> tuple[KeyedVectors, float, str]:
    """From a file, its fastest way, which keeps Python out of the workers."""
    started, before = time.monotonic(), time.process_time()
    model = (FastText if method == "fasttext" else Word2Vec)(
        sg=method != "cbow",
        vector_size=SHARED["width"],
        window=SHARED["window"],
        negative=SHARED["negatives"],
        sample=SHARED["subsample"],
        ns_exponent=SHARED["noise_power"],
        alpha=RATES[method],
        workers=2,
    )
    model.build_vocab(corpus_file=str(path))
    training = time.monotonic()
    model.train(corpus_file=str(path), total_words=model.corpus_total_words, epochs=epochs)
    ended = time.monotonic()
    cost = f"{ended - started:.0f} s, {time.process_time() - before:.0f} core-s"
    return model.wv, epochs * length / (ended - training), cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("data", help="what eval.data_dir would be")
    parser.add_argument("--methods", default=",".join(RATES))
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()
    benchmarks = load_benchmarks(WordEvalSettings(data_dir=given.data))
    print("| Method | Trainer | Words/s | In all |", " | ".join(each.name for each in benchmarks), "|")
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        length = write_words(given.text, folder / "words.txt")
        for method in given.methods.split(","):
            ours = train_ours(given.text, method, given.epochs, folder / method)
            theirs = train_gensim(folder / "words.txt", length, method, given.epochs)
            assert set(ours[0].index_to_key) == set(theirs[0].index_to_key)
            for trainer, (trained, speed, cost) in ("lmscale", ours), ("gensim", theirs):
                vectors = WordVectors(trained.index_to_key, trained.vectors, lowercase=True)
                scores = [benchmark.score(vectors) for benchmark in benchmarks]
                cells = " | ".join(f"{found[0].value:.3f} ± {found[0].stderr:.3f}" for found in scores)
                print(f"| {method} | {trainer} | {speed:,.0f} | {cost} | {cells} |", flush=True)
    coverage = ", ".join(f"{found[-1].task} {found[-1].value:.1%}" for found in scores)
    print(f"{length:,} words of text, {len(vectors):,} in the vocabulary. Coverage: {coverage}.")


if __name__ == "__main__":
    main()
