import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.data import documents, split
from lmscale.errors import UserError


def lines(texts):
    return [line for text in texts for line in text.splitlines()]


def test_whole_documents_are_held_out_in_about_the_share_asked(prepare, sides, jsonl, texts):
    train, validation = sides(prepare(jsonl("a.jsonl", texts(2000)), validation_share=0.1))
    assert sorted(train + validation) == sorted(texts(2000))
    assert 160 < len(validation) < 240


def test_copies_land_on_one_side_across_sources_and_line_ends(prepare, sides, jsonl, texts):
    first, second = jsonl("a.jsonl", texts(300) * 2), jsonl("b.jsonl", [t + "\n" for t in texts(300)[::-1]])
    train, validation = sides(prepare(f"{first},{second}", validation_share=0.3))
    assert len(train) + len(validation) == 900
    assert set(lines(train)).isdisjoint(lines(validation))


@pytest.mark.parametrize("copies", [1, 2, 25])
def test_one_document_is_split_into_contiguous_blocks(prepare, sides, jsonl, texts, copies):
    book = "\n".join(texts(1000)) + "\n"
    train, validation = sides(prepare(jsonl("a.jsonl", [book] * copies)))
    assert all(text in book for text in train + validation)
    assert sorted(lines(train + validation)) == sorted(book.splitlines() * copies)
    assert set(lines(train)).isdisjoint(lines(validation))
    assert 10 < len(lines(validation)) / copies < 120
    assert len(train) <= len(validation) + copies, "training text is broken only where blocks were taken"


def test_a_document_alone_in_one_source_and_among_many_in_another_does_not_leak(prepare, sides, jsonl, texts):
    book = "\n".join(texts(200))
    many = jsonl("many.jsonl", [book, *texts(400, "other")])
    train, validation = sides(prepare(f"{jsonl('one.jsonl', [book])},{many}", validation_share=0.3))
    assert set(lines(train)).isdisjoint(lines(validation))


def test_a_document_that_is_most_of_its_source_trains():
    stream = [split.Passage("x" * size, key, False) for key, size in [(1, 900), (2**63, 5), (2**63 + 1, 5)]]
    chosen = split.choose_split([stream], 0.05, 1e6)
    assert [chosen.is_validation(passage.key) for passage in stream] == [False, True, False]


def test_the_validation_set_is_capped(prepare, sides, jsonl, texts):
    _, validation = sides(prepare(jsonl("a.jsonl", texts(2000)), validation_max_mb=0.002))
    assert 1800 < sum(len(text.encode()) for text in validation) <= 2000


def test_adding_a_shard_moves_no_document(prepare, sides, jsonl, texts):
    folder = jsonl("web/0.jsonl", texts(400)).parent
    _, before = sides(prepare(folder))
    jsonl("web/1.jsonl", texts(400, "new"))
    _, after = sides(prepare(folder))
    assert [text for text in after if text.startswith("doc")] == before


def test_adding_a_shard_leaves_a_validation_source_unchanged(prepare, sides, jsonl, texts):
    folder, held_out = jsonl("web/0.jsonl", texts(50)).parent, jsonl("v.jsonl", texts(5, "held"))
    before = sides(prepare(folder, validation_source=str(held_out)))
    jsonl("web/1.jsonl", texts(50, "new"))
    after = sides(prepare(folder, validation_source=str(held_out)))
    assert before == [texts(50), texts(5, "held")]
    assert after == [texts(50) + texts(50, "new"), texts(5, "held")]


@pytest.mark.parametrize("files", [3, 30])
def test_a_validation_file_inside_the_source_is_not_trained_on(prepare, sides, texts, tmp_path, files):
    books = ["\n".join(texts(40, f"book{number}")) for number in range(files)]
    for number, book in enumerate(books):
        (tmp_path / f"{number:02}.txt").write_text(book)
    corpus = prepare(tmp_path / "*.txt", validation_source=str(tmp_path / "00.txt"))
    assert sides(corpus) == [books[1:], books[:1]]


def test_validating_on_the_training_text_is_refused(prepare, jsonl, texts):
    path = jsonl("a.jsonl", texts(30))
    with pytest.raises(UserError, match=r"30 also in data\.validation_source"):
        prepare(path, validation_source=str(path))


def test_the_tokenizer_learns_nothing_from_validation_text(prepare, sides, jsonl, texts):
    marked = [f"{text} {chr(0x4E00 + number) * 20}" for number, text in enumerate(texts(100))]
    corpus = prepare(jsonl("a.jsonl", marked), tokenizer="sentencepiece", vocab_size=500)
    train, validation = ([len(corpus.tokenizer.encode([t[-1]])[0]) for t in side] for side in sides(corpus))
    assert (set(train), set(validation)) == ({1}, {3})  # one piece, or three bytes


@pytest.mark.parametrize("unit", ["file", "paragraph"])
@pytest.mark.parametrize("gap", ["\n", " ", ""])
def test_a_long_document_loses_no_text(prepare, sides, texts, tmp_path, monkeypatch, unit, gap):
    for module in documents, split:
        monkeypatch.setattr(module, "LONG_DOCUMENT_CHARS", 50_000)
    book = gap.join(text.replace(" ", "_") for text in texts(4000))
    (tmp_path / "book.txt").write_text(book)
    train, validation = sides(prepare(tmp_path / "book.txt", documents=unit))
    assert max(map(len, train)) < len(book)
    assert sorted("".join(train + validation).replace("\n", "")) == sorted(book.replace("\n", ""))


@given(st.lists(st.sampled_from(["a" * 300, "word ", "\n", " " * 900, "é" * 50 + "\n"]), max_size=60))
def test_blocks_join_up_to_the_text(pieces):
    assert "".join(split.blocks("".join(pieces))) == "".join(pieces)


def test_an_edit_moves_no_distant_block(texts):
    before = list(split.blocks("\n".join(texts(1000))))
    after = list(split.blocks("\n".join(itertools.chain(["a new first line"], texts(1000)))))
    assert before[5:] == after[-len(before) + 5 :]


def test_wikitext_is_split_without_loss(prepare, shared_data):
    corpus = prepare(shared_data / "wikitext2/wiki.*.tokens.gz", tokenizer="sentencepiece", vocab_size=1024)
    streams = corpus.train + corpus.validation
    assert sum(corpus.tokenizer.byte_lengths[stream.tokens].sum() for stream in streams) == 1121681 + 1256449
    assert 0.03 < corpus.validation_tokens / corpus.train_tokens < 0.08
