"""What is masked and which texts are paired, on corpora whose every word says where it came from."""

import json
import random
import re

import numpy as np
import pytest
import tokenizers

from lmscale.data.corpus import PADDING, DataSettings, prepare_corpus
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.objectives.masked_rows import MaskedRows
from lmscale.objectives.masking_settings import MaskingSettings

PAD, UNK, CLS, SEP, MASK, STOP, SUFFIX, FIRST_WORD = range(8)
WORDS = 400  # word N of document D has the id FIRST_WORD + D * WORDS + N
DOCUMENTS = 60


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*names, ".", "##x", *(f"w{n}z" for n in range(DOCUMENTS * WORDS))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(dict(zip(pieces, range(len(pieces)), strict=True)))
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    backend.add_special_tokens(names)
    tokenizer = HubTokenizer(backend, SEP, {"cls": CLS, "sep": SEP, "mask": MASK, "pad": PAD})

    def corpus(documents=DOCUMENTS, suffixes=0, lengths=(15, 120), **settings):
        rng, folder, records = random.Random(0), tmp_path_factory.mktemp("corpus"), []
        for document in range(documents):
            words = [
                f"w{document * WORDS + n}z" + "x" * rng.randint(0, suffixes)
                for n in range(rng.randint(*lengths))
            ]
            names = [" ".join(words[n : n + 3]) for n in range(0, len(words) - 2, 20)]
            text = " ".join(
                w + " .\n" * (n % 20 > 1 and rng.random() < 0.2) for n, w in enumerate(words[:-1])
            )
            records.append(json.dumps({"text": f"{text} {words[-1]} .", "names": names}))
        (folder / "a.jsonl").write_text("\n".join(records))
        return prepare_corpus(
            DataSettings(str(folder / "a.jsonl"), validation_share=0.2, **settings), folder, tokenizer
        )

    return corpus


@pytest.fixture(scope="module")
def plain(prepare):
    return prepare()


@pytest.fixture(scope="module")
def suffixed(prepare):
    return prepare(suffixes=2, entities="field:names")


def rows_of(corpus, count=1000, length=64, isolate=False, progress=1.0, **settings):
    return MaskedRows(corpus, MaskingSettings(**settings), isolate).train(
        0, np.arange(count), length, progress
    )


def original_and_chosen(rows):
    row, slot = np.nonzero(rows["targets"] >= 0)
    original, chosen = rows["tokens"].copy(), np.zeros(rows["tokens"].shape, bool)
    original[row, rows["places"][row, slot]] = rows["targets"][row, slot]
    chosen[row, rows["places"][row, slot]] = True
    return original, chosen


def pairs_of(rows):
    """Each pair's label and its two texts."""
    original, _ = original_and_chosen(rows)
    for row, slot in np.argwhere(rows["pair_labels"] >= 0):
        own = rows["segments"][row] == slot + 1
        ids, types = original[row, own], rows["types"][row, own]
        assert own.argmax() == rows["pair_places"][row, slot]
        assert rows["positions"][row, own].tolist() == list(range(own.sum()))
        first, second = ids[types == 0], ids[types == 1]
        assert (first[0], first[-1], second[-1]) == (CLS, SEP, SEP)
        yield rows["pair_labels"][row, slot], first[1:-1], second[:-1]


def words_of(ids):
    return ids[ids >= FIRST_WORD] - FIRST_WORD


def test_special_tokens_are_never_chosen_or_inserted_and_the_shares_are_berts(plain):
    numbers = np.where(np.arange(10_000) % 10, np.arange(10_000), PADDING)
    rows = MaskedRows(plain, MaskingSettings(pairs="next")).train(0, numbers, 64)
    original, chosen = original_and_chosen(rows)
    assert (original[numbers != PADDING] == PAD).any()
    assert (original[numbers == PADDING] == PAD).all()
    assert (rows["pair_labels"][numbers == PADDING] == -1).all()
    assert original[chosen].min() > MASK <= rows["tokens"][chosen].min()
    assert np.array_equal(rows["text"], original > MASK)
    assert chosen.sum() / rows["text"].sum() == pytest.approx(0.15, abs=0.001)
    assert np.mean(rows["tokens"][chosen] == MASK) == pytest.approx(0.8, abs=0.005)
    assert np.mean(rows["tokens"][chosen] == original[chosen]) == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize("unit", ["word", "ngram", "span", "entity"])
def test_all_of_a_words_pieces_are_chosen_together(suffixed, unit):
    rows = rows_of(suffixed, units=(unit,))
    original, chosen = original_and_chosen(rows)
    continues = (original[:, 1:] == SUFFIX) & (original[:, :-1] > MASK)
    assert np.array_equal(chosen[:, 1:][continues], chosen[:, :-1][continues])
    assert chosen.sum() / rows["text"].sum() == pytest.approx(0.15, abs=0.005)


def run_lengths(corpus, unit):
    """So few are chosen, in rows so long, that runs seldom touch or are cut short."""
    _, chosen = original_and_chosen(rows_of(corpus, 100, 3000, units=(unit,), rate=0.03))
    edges = np.flatnonzero(np.diff(chosen.ravel()))
    return edges[1::2] - edges[::2]


def test_spans_and_ngrams_have_the_papers_lengths(prepare):
    corpus = prepare(lengths=(300, 400))
    assert run_lengths(corpus, "span").mean() == pytest.approx(
        3.8, abs=0.2
    )  # clamping at ten would give 4.46
    ngrams = run_lengths(corpus, "ngram")
    assert np.bincount(ngrams)[1:4] / len(ngrams) == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.02)


def test_a_span_has_one_fate_and_its_boundaries_are_not_chosen(plain):
    rows = rows_of(plain, 100, units=("span",), span_boundary=True)
    _, chosen = original_and_chosen(rows)
    for row, slot in np.argwhere(rows["targets"] >= 0):
        first, last = rows["span_firsts"][row, slot], rows["span_lasts"][row, slot]
        assert first <= rows["places"][row, slot] <= last
        assert chosen[row, first - 1 : last + 2].tolist() == [False, *[True] * (last + 1 - first), False]
        assert len(set(rows["tokens"][row, first : last + 1] == MASK)) == 1


def test_entities_are_masked_whole_and_first_but_only_in_their_stage(prepare):
    corpus, found = prepare(entities="field:names"), []
    for progress in 0.69, 0.7:
        rows = rows_of(corpus, progress=progress, units=("token", "entity"), stage_ends=(0.7,))
        original, chosen = original_and_chosen(rows)
        opens = (original[:, :-2] >= FIRST_WORD) & ((original[:, :-2] - FIRST_WORD) % 20 == 0)
        opens &= original[:, 2:] == original[:, :-2] + 2
        found.append(np.stack([chosen[:, :-2][opens], chosen[:, 1:-1][opens], chosen[:, 2:][opens]]).sum(0))
    assert found[0].mean() / 3 == pytest.approx(0.15, abs=0.02)
    assert np.mean(found[0] == 3) < 0.01
    assert np.mean(found[1] == 3) > 0.5
    assert np.isin(found[1], (0, 3)).mean() > 0.99  # all but a document's last three words


def test_a_false_next_sentence_is_from_another_document(plain):
    pairs = list(pairs_of(rows_of(plain, pairs="next")))
    for label, *texts in pairs:
        first, second = map(words_of, texts)
        if len(first) and len(second):
            assert len(set(first // WORDS)) == len(set(second // WORDS)) == 1
            assert first[0] // WORDS != second[0] // WORDS if label else second[0] == first[-1] + 1
    assert np.mean([label for label, *_ in pairs]) == pytest.approx(0.5, abs=0.04)
    assert np.mean([first[-1] == STOP for _, first, _ in pairs]) > 0.9


def test_a_false_order_is_two_neighbours_swapped(plain):
    documents = {words_of(ids.astype(int))[0] // WORDS: ids for ids in plain.train[0].documents()}
    for label, *texts in pairs_of(rows_of(plain, pairs="order")):
        earlier, later = (words_of(text) for text in (texts[::-1] if label else texts))
        if len(earlier) and len(later):
            assert len(set(earlier // WORDS) | set(later // WORDS)) == 1
            assert later[0] > earlier[-1] if label else later[0] == earlier[-1] + 1
            # All that may lie between them is what was cut off the ends of two sentences.
            ids = documents[earlier[0] // WORDS].tolist()
            between = ids[ids.index(earlier[-1] + FIRST_WORD) : ids.index(later[0] + FIRST_WORD)]
            assert len(between) < 60


@pytest.mark.parametrize("pairs", ["next", "order"])
def test_lengths_and_cuts_do_not_give_the_label_away(plain, pairs):
    found = list(pairs_of(rows_of(plain, 3000, pairs=pairs)))
    labels = np.array([label for label, *_ in found])
    for tell in (
        lambda first, second: (len(first) // 8, len(second) // 8),
        lambda first, second: ((len(first) + len(second)) // 4,),
        lambda first, second: (first[-1] == STOP, second[-1] == STOP, second[0] == STOP),
    ):
        _, kinds = np.unique([tell(*texts) for _, *texts in found], axis=0, return_inverse=True)
        guesses = np.bincount(kinds, labels) > np.bincount(kinds) / 2
        assert np.mean(guesses[kinds] == labels) < 0.56


def test_one_document_gives_no_next_sentences_though_the_split_cuts_it(prepare):
    corpus = prepare(documents=1, lengths=(4000, 4000))
    assert len(corpus.train[0].offsets) > 3
    with pytest.raises(UserError, match="another document"):
        rows_of(corpus, pairs="next")
    assert (rows_of(corpus, 10, pairs="order")["pair_labels"] >= 0).any()


def test_blocks_of_one_document_are_not_taken_for_others(prepare):
    corpus = prepare(documents=3, lengths=(WORDS, WORDS))
    assert len(corpus.train[0].offsets) > 5
    for label, first, second in pairs_of(rows_of(corpus, 300, pairs="next")):
        assert not label or set(words_of(first) // WORDS).isdisjoint(words_of(second) // WORDS)


@pytest.mark.parametrize(
    ("pairs", "isolate"), [("none", False), ("none", True), ("next", False), ("order", False)]
)
def test_rows_are_full_and_follow_from_their_numbers_alone(plain, pairs, isolate):
    maker = MaskedRows(plain, MaskingSettings(units=("span",), pairs=pairs), isolate)
    whole = maker.train(3, np.arange(1000), 64)
    assert np.mean(whole["tokens"] == PAD) < 0.003
    for numbers in [5], [999, 0, 417]:
        part = maker.train(3, np.array(numbers), 64)
        assert all(np.array_equal(part[name], whole[name][numbers]) for name in whole)
    assert not np.array_equal(maker.train(4, np.arange(1000), 64)["places"], whole["places"])
    assert set(original_and_chosen(whole)[0].ravel()) >= set(plain.train[0].tokens)


def test_held_out_rows_hold_each_validation_word_once(plain):
    original, _ = original_and_chosen(MaskedRows(plain, MaskingSettings()).held_out(64, 10**6))
    assert words_of(original).tolist() == words_of(plain.validation[0].tokens.astype(int)).tolist()


def test_robertas_tokenizer_gets_its_own_template(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"Text {n} starts here. And then it ends.\n" for n in range(40)))
    settings = DataSettings(str(tmp_path / "a.txt"), "line", tokenizer="bpe", vocab_size=300)
    corpus = prepare_corpus(settings, tmp_path)
    rows = rows_of(corpus, 4, pairs="order")
    original, _ = original_and_chosen(rows)
    text = corpus.tokenizer.backend.decode(original[0, rows["segments"][0] == 2], skip_special_tokens=False)
    assert re.fullmatch(r"<s>[^<]+\.</s></s>[^<]+\.</s>", text)
    assert not rows["types"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"units": ("phrase",)}, "needs data.phrases"),
        ({"longest_span": 5}, "applies only to objective.masking.units=span"),
        ({"units": ("token", "word"), "stage_ends": (0.2, 0.5)}, "needs 1 rising"),
        ({"mask_share": 0.95}, "at most 1"),
        ({"length": 8}, "too short"),
    ],
)
def test_what_cannot_work_is_refused(plain, settings, message):
    with pytest.raises(UserError, match=message):
        rows_of(plain, **settings)
