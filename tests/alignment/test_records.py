import json

import pytest
from etils import epath

from lmscale.alignment.examples import Framing
from lmscale.alignment.records import Record, read_records
from lmscale.alignment.settings import RecordSettings
from lmscale.alignment.splits import load_split, trained_topics
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError

ASKED = "\n\nHuman: Hi\n\nAssistant:"
USER = {"role": "user", "content": "Hi"}
BYTES = Framing(ByteTokenizer(), start_token=False, room=4096)


def said(text):
    return {"role": "assistant", "content": text}


def written(folder, *rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return epath.Path(folder / name)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "completion": " Yes"},
        {"Prompt": ASKED + " ", "Response": "Yes"},
        {"instruction": "Hi", "input": "", "output": "Yes"},
        {"instruction": "Hi", "instances": [{"input": "", "output": "Yes"}]},
        {"messages": [USER, said("Yes")]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"prompt": [USER], "completion": [said("Yes")]},
        {"prompt": ASKED, "answers": [" No", " Yes"], "scores": [1, 2]},
    ],
)
def test_every_form_of_a_demonstration_reads_alike(tmp_path, row):
    (record,) = read_records(written(tmp_path, row), "demonstrations")
    assert record.exchanges == [(ASKED, " Yes")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": " Yes sir", "rejected": " Yes no"},
        {"chosen": ASKED + " Yes sir", "rejected": ASKED + " Yes no"},
        {"chosen": [USER, said("Yes sir")], "rejected": [USER, said("Yes no")]},
        {"prompt": "Hi", "chosen": [USER, said("Yes sir")], "rejected": [USER, said("Yes no")]},
        {"prompt": [USER], "chosen": [said("Yes sir")], "rejected": [said("Yes no")]},
        {"system": "", "question": "Hi", "chosen": "Yes sir", "rejected": "Yes no"},
        {"prompt": ASKED, "ranking": [" Yes sir", " Yes no"]},
        {"prompt": ASKED, "responses": [" Yes no", " Yes sir"], "ranks": [2, 1]},
        {"prompt": ASKED, "responses": [" Yes no", " Yes sir"], "scores": ["9", "10"]},
        {"prompt": ASKED, "answers": [" Yes no", " Yes sir"], "scores": [0.1, 0.9]},
    ],
)
def test_every_form_of_a_preference_reads_alike(tmp_path, row):
    (record,) = read_records(written(tmp_path, row), "preferences")
    assert record.prompt == ASKED
    assert [answer for _, answer in sorted(zip(record.scores, record.answers, strict=True))] == [
        " Yes no",
        " Yes sir",
    ]


def test_prompts_are_read_whatever_their_answers_are(tmp_path):
    rows = {"question": "Hi", "answer": ["a", "b"]}, {"messages": [USER]}, {"messages": [USER, said("Yes")]}
    assert [record.prompt for record in read_records(written(tmp_path, *rows), "prompts")] == [ASKED] * 3


def test_a_prompt_that_is_not_given_ends_at_a_whole_word(tmp_path):
    (record,) = read_records(
        written(tmp_path, {"chosen": "It is blue", "rejected": "It is black"}), "preferences"
    )
    assert (record.prompt, record.answers) == ("It is", (" blue", " black"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "completion": "b"}, "needs chosen and rejected"),
        ({"query": "a", "chosen": "b", "rejected": "c"}, "has no prompt among"),
        ({"prompt": "a", "answers": ["b", "c"]}, "needs scores"),
        ({"prompt": "a", "answers": ["b", "c"], "scores": [1]}, "a number for each"),
        ({"prompt": "a", "answers": ["b", "c"], "scores": [1, float("nan")]}, "a number for each"),
        ({"prompt": "a", "ranking": [1, 0]}, "must all be text"),
        ({"prompt": "a", "ranking": ["b"] * 65}, "the limit is 64"),
        (
            {"chosen": [USER, said("a")], "rejected": [{**USER, "content": "Ho"}, said("b")]},
            "only in their last",
        ),
        ({"prompt": [{"role": "tool", "content": ""}], "chosen": "a", "rejected": "b"}, "role must be"),
        ({"instruction": None, "input": "a", "chosen": "b", "rejected": "c"}, "instruction is empty"),
        ({"prompt": "a", "Prompt": "b", "chosen": "b", "rejected": "c"}, "differ only in spelling"),
        ({"prompt": "\ud83d", "chosen": "a", "rejected": "b"}, "surrogate"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, row, cause):
    path = written(tmp_path, {"prompt": "a", "chosen": "b", "rejected": "c"}, row)
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        list(read_records(path, "preferences"))


def test_messages_in_a_csv_cell_are_not_learnt_as_text(tmp_path):
    (tmp_path / "a.csv").write_text(f'prompt,chosen,rejected\nHi,"{[said("a")]}","{[said("b")]}"\n')
    with pytest.raises(UserError, match="line 2: chosen spells a list of messages"):
        list(read_records(epath.Path(tmp_path / "a.csv"), "preferences"))


def test_a_conversation_teaches_every_answer_and_its_end(tmp_path):
    (record,) = read_records(
        written(tmp_path, {"messages": [USER, said("A"), USER, said("B")]}), "demonstrations"
    )
    (((text,), _, _),) = BYTES.demonstrations([record])
    assert bytes(text["tokens"].tolist()).decode() == f"{ASKED} A{ASKED} B"
    assert text["targets"][text["targets"] >= 0].tolist() == [*b" A", 256, *b" B", 256]


def numbered(numbers, spelling="Question {}?"):
    return [{"prompt": spelling.format(n), "chosen": " yes", "rejected": " no"} for n in numbers]


def prompts(items):
    return {" ".join(record.prompt.lower().split()) for record, _ in items}


def test_held_out_prompts_are_in_no_stage_s_training(tmp_path):
    first = written(
        tmp_path, *numbered(range(200)), *numbered(range(200), "question  {}?"), name="first.jsonl"
    )
    sft = load_split(RecordSettings(str(first)), "demonstrations", BYTES, frozenset())
    assert 4 <= len(prompts(sft.held_out)) <= 20
    assert not prompts(sft.held_out) & prompts(sft.training)

    sft.save_topics(epath.Path(tmp_path / "run"))
    assert trained_topics(epath.Path(tmp_path / "run")) == trained_topics(epath.Path(tmp_path)) == sft.trained

    second = str(written(tmp_path, *numbered(range(100, 400))))
    for data in (
        RecordSettings(second, validation_share=0.3),
        RecordSettings(second, validation_source=str(first)),
    ):
        ppo = load_split(data, "prompts", BYTES, sft.trained)
        assert ppo.held_out
        assert not prompts(ppo.held_out) & (prompts(ppo.training) | prompts(sft.training))


def test_the_turns_of_one_conversation_stay_on_one_side():
    assert Record.of([ASKED]).topic == Record.of([f"{ASKED} A{ASKED}"]).topic != Record.of(["Ho"]).topic


def test_what_is_left_out_is_counted(tmp_path):
    tied, long = ({"prompt": "a", "chosen": answer, "rejected": "b"} for answer in ("b", "c" * 5000))
    path = written(tmp_path, *numbered(range(9)), tied, long, long)
    notes = " ".join(load_split(RecordSettings(str(path)), "preferences", BYTES, frozenset()).notes)
    assert f"1 of the 12 records of {path} are left out because their answers are tied" in notes
    assert f"2 of the 12 records of {path} are left out because they have over 4,096 tokens" in notes


def test_real_files(shared_data):
    seeds = epath.Path(shared_data / "self_instruct/seed_tasks.jsonl.gz")
    records = list(read_records(seeds, "demonstrations"))
    assert len(records) == 175
    assert records[1].prompt.endswith("given pairs?\n\nNight : Day :: Right : Left\n\nAssistant:")
    pairs = list(read_records(next(epath.Path(shared_data / "hh_rlhf").glob("*.gz")), "preferences"))
    assert len(pairs) == 500
    assert all(pair.prompt.endswith("\n\nAssistant:") for pair in pairs)
