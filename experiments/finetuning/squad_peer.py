"""Answers a run's SQuAD questions again with transformers: python -m experiments.finetuning.squad_peer RUN FILE"""

import argparse
import gzip
import json
import pathlib

import torch
import transformers

from lmscale.evaluation.matching import equal, overlap, squad_words


def answer(model, tokenizer, question: str, passage: str) -> str:
    """The best span of at most 30 tokens, in windows of 384 that overlap by 128."""
    windows = tokenizer(
        *(question.strip(), passage),
        **{"truncation": "only_second", "max_length": 384, "stride": 128},
        **{"return_overflowing_tokens": True, "return_offsets_mapping": True},
    )
    spans = []
    for index, (ids, offsets) in enumerate(zip(windows.input_ids, windows.offset_mapping, strict=True)):
        out, inside = model(torch.tensor([ids])), windows.sequence_ids(index)
        starts, ends = out.start_logits[0].tolist(), out.end_logits[0].tolist()
        spans += [
            (starts[first] + ends[last], passage[offsets[first][0] : offsets[last][1]])
            for first in range(len(ids))
            for last in range(first, min(first + 30, len(ids)))
            if inside[first] == inside[last] == 1
        ]
    return max(spans)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=pathlib.Path, help="the folder of a run with task=squad and epochs=0")
    parser.add_argument("file", help="the gzipped SQuAD file that it scored")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th question")
    options = parser.parse_args()
    name = json.loads((options.run / "config.json").read_text())["settings"]["base"]
    with (options.run / "predictions/dev.jsonl").open() as file:
        ours = {row["id"]: row["prediction"] for row in map(json.loads, file)}
    with gzip.open(options.file) as file:
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
    questions = [(row, paragraph["context"]) for paragraph in paragraphs for row in paragraph["qas"]][
        :: options.every
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name).eval()
    with torch.inference_mode():
        theirs = {row["id"]: answer(model, tokenizer, row["question"], passage) for row, passage in questions}
    for side, said in {"lmscale": ours, "transformers": theirs}.items():
        f1, exact = (
            sum(
                max(measure(true["text"], said[row["id"]]) for true in row["answers"]) for row, _ in questions
            )
            / len(questions)
            for measure in (overlap(squad_words), equal(squad_words))
        )
        print(f"{side}: F1 {f1:.4f}, exact match {exact:.4f}")
    print(f"{sum(ours[key] == text for key, text in theirs.items())} of {len(theirs)} answers are the same.")


if __name__ == "__main__":
    main()
