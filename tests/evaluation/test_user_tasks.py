import pytest

from lmscale.errors import UserError
from tests.evaluation.fakes import FakeModel, suite_of, write_jsonl

COLUMNS = "{question} {answer:x,y,z}"


def items(path, template=None, **settings):
    return list(suite_of(path, template=template, **settings).entries[0].everything)


def table(folder, text, name="task.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("task.jsonl", '{"question": "Half of 15?", "answer": 7.5}\n\n{"Question": "A, B?", "Answer": "C"}'),
        ("task.csv", 'question,answer\nHalf of 15?,7.5\n"A, B?",C\n'),
        ("TASK.CSV", "\ufeffMy quiz;\r\nAnswer;Question\r\n7.5; Half of 15? \r\n;\r\nC;A, B?\r\n"),
        ("task.tsv", "question\tanswer\nHalf of 15?\t7.5\nA, B?\tC\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_items(tmp_path, name, text):
    assert [item.solved for item in items(table(tmp_path, text, name))] == [
        "Q: Half of 15?\nA: 7.5",
        "Q: A, B?\nA: C",
    ]


def test_a_template_has_a_description_literal_braces_and_line_ends_typed_in_a_shell(tmp_path):
    task = write_jsonl(
        tmp_path / "task.jsonl", [{"en": "{dog}", "fr": ["chien", "chienne"]}, {"en": "cat", "fr": "chat"}]
    )
    suite = suite_of(task, shots=(1,), template=r"Translate.\n---\n{{{en}}} =\n{fr}")
    assert suite.requests("task", 1)[1] == ("Translate.\n\n{{dog}} =\nchien\n\n{cat} =\n", "")
    assert suite.evaluate(FakeModel(write=lambda _: "chienne\nmore"), None)[0].value == 0.5


def test_each_file_can_have_its_template_beside_it(tmp_path):
    table(tmp_path, "{word} ->{plural}\r\n", "task.template")
    assert items(table(tmp_path, "word,plural\nox,oxen\n"))[0].solved == "ox ->oxen"


def test_an_answer_of_several_lines_can_be_written_in_full(tmp_path):
    task, answer = tmp_path / "task.jsonl", "é" * 40 + "\nand more"
    write_jsonl(task, [{"question": "poem", "answer": answer}])
    model = FakeModel(write=lambda _: f" {answer}\n\nQ:")
    assert suite_of(task).evaluate(model, None)[0].value == 1
    assert model.generated_with["max_tokens"] > len(f" {answer}".encode())


@pytest.mark.parametrize("answers", [("RED", "blue"), ("x", "Z"), ("a", "C"), ("0", "2"), ("1", "3")])
def test_the_right_choice_is_its_text_its_column_a_letter_or_a_number(tmp_path, answers):
    task = table(tmp_path, "question,x,y,z,answer\nq1,red,green,,{}\nq2,red,green,blue,{}\n".format(*answers))
    found = [(item.choices, item.answers) for item in items(task, COLUMNS)]
    assert found == [(("red", "green"), ("red",)), (("red", "green", "blue"), ("blue",))]


def test_a_star_chooses_among_all_the_answers(tmp_path):
    task = table(tmp_path, "text,label\ngood,positive\nbad,negative\nfine,Positive\n")
    found = [(item.choices, item.gold) for item in items(task, "{text}: {label:*}")]
    assert found == [(("negative", "positive"), (gold,)) for gold in (1, 0, 1)]


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        (
            "q,r,g,b,1\nq2,r,g,b,2\n",
            COLUMNS,
            "line 2: the answer '1' could be a number from 0 or a number from 1",
        ),
        ("q,2,1,3,1\nq2,1,2,3,3\n", COLUMNS, "could be the choice's text or a number from 1"),
        ("q,r,g,b,r\nq2,r,g,b,pink\n", COLUMNS, "line 3: the answer 'pink' names none"),
        ("q,r,,,r\n", COLUMNS, "line 2 .* two or more choices"),
        ("q,r,g,b,\n", None, "line 2 .* 'answer' is empty"),
        (",r,g,b,r\n", None, "line 2 .* question is empty"),
        ('q,r,g,b,"a\n\nb"\n', None, "line 2: the answer holds an empty line"),
        ("", None, "has no items"),
        ("".join(f"q,r,g,b,{n}\n" for n in range(201)), "{question} {answer:*}", "line 202: .* over 200"),
        ("q,r,g,b,r\n", "{prompt} {answer}", "needs a header row with the columns prompt, answer"),
        ("q,r,g,b,r\n", "{question} {answer", "unmatched brace"),
        ("q,r,g,b,r\n", "{question} {answer}.", "must end with the answer"),
        ("q,r,g,b,r\n", "{question} A:", "must end with the answer"),
        ("q,r,g,b,r\n", "{Answer} {answer}", "shows the answer"),
        ("q,r,g,b,r\n", "{question:>9} {answer}", "colon only in its last field"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unclear_tasks_are_refused_with_the_cause(tmp_path, rows, template, message):
    with pytest.raises(UserError, match=message):
        items(table(tmp_path, "question,x,y,z,answer\n" + rows), template)


def test_a_file_is_never_reported_under_another_task_s_name(tmp_path):
    rows = [{"question": "q", "answer": "a"}]
    assert suite_of(write_jsonl(tmp_path / "piqa.jsonl", rows)).entries[0].task.name == "piqa_file"
    with pytest.raises(UserError, match="both be reported as mine"):
        suite_of(*(write_jsonl(tmp_path / folder / "mine.jsonl", rows) for folder in "ab"))


def test_a_prepared_tfds_split_is_a_task(tmp_path):
    import numpy as np
    import tensorflow_datasets as tfds

    class Riddles(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = "1.0.0"
        pkg_dir_path = tmp_path

        def _info(self):
            text = tfds.features.Text()
            features = {"context": text, "endings": tfds.features.Sequence(text), "label": np.int32}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"context": "Café", "endings": ["au lait", "noir"], "label": 0}

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Riddles(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=offline)
    (item,) = items("tfds:riddles@test", "{context} {label:endings}", data_dir=str(tmp_path))
    assert (item.solved, item.choices) == ("Café au lait", ("au lait", "noir"))


def test_a_csv_cell_may_list_the_choices_and_number_them_with_a_point(tmp_path):
    task = table(tmp_path, "q,options,answer\nSky?,\"['blue', 'red']\",0.0\nBlood?,['blue' 'red'],1.0\n")
    found = [(item.choices, item.gold) for item in items(task, "{q} {answer:options}")]
    assert found == [(("blue", "red"), (gold,)) for gold in (0, 1)]


@pytest.mark.parametrize(
    ("name", "text", "template", "message"),
    [
        ("a.csv", "question,answer\nq,\"['a', 'b']\"\n", None, "line 2 on, 'answer' could be lists"),
        ("a.csv", "question,answer\nq,1\nr,#DIV/0!\n", None, "line 3: .*spreadsheet's error"),
        ("a.csv", "country,city\nPeru,Lima\n", None, "Name its own fields in eval.template"),
        ("a.csv", "q,a\nq,0\nr,1\ns,1.0\nt,n/a\n", "{q} {a:*}", "line 5: the label 'n/a'"),
        ("a.jsonl", '{"question": "q", "answer": NaN}', None, "line 1 .* 'answer' is empty"),
        ("a.jsonl", r'{"question": "\ud83d", "answer": "a"}', None, "line 1 .*surrogate"),
    ],
)
def test_a_gap_or_a_list_is_not_taken_for_text(tmp_path, name, text, template, message):
    with pytest.raises(UserError, match=message):
        items(table(tmp_path, text, name), template)


@pytest.mark.parametrize("template", ["Add.\n--- \n{q}\n{a}\n", "Add.\\n---\\n{q}\\n{a}\n"])
def test_the_files_beside_a_task_are_read_however_they_were_saved(tmp_path, template):
    table(tmp_path, template, "task.template")
    write_jsonl(tmp_path / "task.train.jsonl", [{"q": "1+1", "a": 2}])
    suite = suite_of(table(tmp_path, "q,a\n2+2,4\n3+3,6\n"), shots=(1,))
    assert suite.requests("task", 1)[0] == ("Add.\n\n1+1\n2\n\n2+2\n", "")
