"""Words, benchmarks and files."""

import gzip

import numpy as np
import pytest
from etils import epath

from lmscale.errors import UserError
from lmscale.word_vectors.benchmarks import load_benchmarks, read_benchmark
from lmscale.word_vectors.settings import WordDataSettings, WordEvalSettings
from lmscale.word_vectors.vectors import WordVectors
from lmscale.word_vectors.vocabulary import count_words, split_words

WORDS = [*(f"w{index}" for index in range(11)), "naïve"]
VECTORS = WordVectors(WORDS, np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32), lowercase=True)


def test_words():
    text = "Don’t (CAFE\u0301), हिन्दी 42!"
    assert split_words(text, WordDataSettings()) == ["don't", "café", "हिन्दी", "42"]
    assert split_words("New_York, U.S.", WordDataSettings(words="spaces", lowercase=False)) == [
        "New_York,",
        "U.S.",
    ]


def test_counting_forgets_the_rarest_words_when_memory_runs_out():
    counts = count_words((["the"] * 10 + [f"rare{i}-{j}" for j in range(30)] for i in range(8)), most=100)
    assert counts["the"] == 80 and len(counts) <= 100


@pytest.fixture
def peer(tmp_path):
    models = pytest.importorskip("gensim.models", reason="needs the peers extra")
    for binary in True, False:
        VECTORS.save(tmp_path / "vectors", binary)
        loaded = models.KeyedVectors.load_word2vec_format(tmp_path / "vectors", binary=binary)
        assert loaded.index_to_key == WORDS and np.array_equal(loaded.vectors, VECTORS.matrix)
    return loaded


def test_neighbours_and_analogies_are_gensims(peer):
    assert dict(VECTORS.neighbours("Naïve", 4)) == pytest.approx(dict(peer.most_similar("naïve", topn=4)))
    theirs = peer.most_similar(["w2", "w3"], ["w1"], topn=3)
    assert dict(VECTORS.analogy("w1", "w2", "w3", 3)) == pytest.approx(dict(theirs))
    with pytest.raises(UserError, match="'owl' has no vector"):
        VECTORS["owl"]


def test_scores_are_gensims(peer, tmp_path):
    rng, pairs, analogies = np.random.default_rng(1), tmp_path / "pairs.tsv", tmp_path / "questions.txt"
    items = [rng.choice([*WORDS, "unknown"], 4, replace=False) for _ in range(200)]
    pairs.write_text("".join(f"{a.upper()}\t{b}\t{rng.integers(10)}\n" for a, b, _, _ in items[:40]))
    analogies.write_text(": section\n" + "".join(" ".join(item) + "\n" for item in items))
    benchmarks = load_benchmarks(WordEvalSettings((str(pairs), str(analogies))))
    (spearman, coverage), (accuracy, _) = (benchmark.score(VECTORS) for benchmark in benchmarks)
    _, theirs, unknown = peer.evaluate_word_pairs(pairs)
    assert spearman.value == pytest.approx(theirs[0], abs=2e-3)
    assert 0 < coverage.value == pytest.approx(1 - unknown / 100) and coverage.value < 1
    assert 0 < accuracy.value == pytest.approx(peer.evaluate_word_analogies(analogies)[0])


@pytest.mark.parametrize(
    "text",
    [
        "# comment\ncat\tdog\t7.5\nsun\tmoon\t3\n",
        "\ufeffMy pairs,,\r\nWord 1,Word 2,Human (mean)\r\ncat,dog,7.5\r\n,,\r\nsun,moon,3\r\n",
        '"cat";"dog";"7,5"\n"sun";"moon";"3"',
        "word1\tword2\tPOS\tSimLex999\tconc(w1)\ncat\tdog\tN\t7.5\t4\nsun\tmoon\tN\t3\t5\n",
        "id,score,word2,word1\n1,7.5,dog,cat\n2,3,moon,sun\n",
        "cat  dog 7.5\n\nsun moon 3 \n",
    ],
)
def test_pairs_as_people_save_them(tmp_path, text):
    (path := tmp_path / "pairs.gz").write_bytes(gzip.compress(text.encode()))
    benchmark = read_benchmark("pairs", epath.Path(path))
    assert (benchmark.items, benchmark.ratings) == ([["cat", "dog"], ["sun", "moon"]], [7.5, 3])
    assert [(score.metric, score.value) for score in benchmark.score(VECTORS)] == [("coverage", 0)]


@pytest.mark.parametrize(
    "text, message",
    [
        ("a b 1\nc d\n", "line 2: expected two words and a rating"),
        ("a b 1\nc d high\n", "line 2: 'high' is not a finite number"),
        ("Word 1,Word 2,Score\na,b,n/a\nc,d,1\n", "line 2: 'n/a'"),
        ("a b 1 checked\n", "line 1: expected two words and a rating"),
        ("a b c d\na b c\n", "line 2: expected four words"),
        ("a b N 1\nc d N 2\n", "line 1 on, ratings seem to be in the fourth column"),
        ("# nothing\n", "holds neither"),
    ],
)
def test_bad_benchmarks(tmp_path, text, message):
    (path := tmp_path / "bad.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_benchmark("bad", epath.Path(path))


def test_the_published_benchmarks_are_read_whole(shared_data):
    sizes = {
        each.name: len(each.items) for each in load_benchmarks(WordEvalSettings(data_dir=str(shared_data)))
    }
    assert sizes == {"wordsim353": 353, "simlex999": 999, "analogies": 19_544}
