"""Scores and summaries of facebook/bart-large-cnn, here and in transformers: compare.py ARTICLES.jsonl [MODEL]."""

import sys

import numpy as np

import lmscale
from lmscale.data.tables import read_rows

ARTICLES = 2
SHORT = 20  # tokens of the greedy output
PUBLISHED = {"beams": 4, "length_penalty": 2, "beam_rule": "bart", "min_tokens": 54, "no_repeat_ngram": 3}


def with_transformers(name: str, pairs: list[tuple[str, str]]) -> tuple[list[float], list[str], list[str]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.BartForConditionalGeneration.from_pretrained(name).requires_grad_(False)
    plain = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    scores, greedy, searched = [], [], []
    for article, summary in pairs:
        source, labels = (tokenizer(text, return_tensors="pt").input_ids for text in (article, summary))
        logprobs = model(source, labels=labels).logits.log_softmax(-1).gather(-1, labels[..., None])
        scores.append(logprobs[0, 1:-1].sum().item())
        for outputs, options in (greedy, {**plain, "max_length": SHORT + 2}), (searched, {}):
            ids = model.generate(source, **options)[0]
            outputs.append(
                tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )
    return scores, greedy, searched


def main(path: str, name: str = "facebook/bart-large-cnn") -> None:
    rows = (row.fields for row in read_rows(path))
    pairs = [(row["turns"][0].removeprefix("Summarize: "), row["reference"][0]) for row in rows]
    pairs = sorted(pairs, key=lambda pair: len(pair[0]))[:ARTICLES]
    articles = [article for article, _ in pairs]
    scores, greedy, searched = with_transformers(name, pairs)

    model = lmscale.load(name)
    ours = [scored.logprob for scored in model.score(pairs)]
    print("Tokens of the articles:", list(map(len, model.tokenizer.encode(articles))))
    print(
        f"Log-probabilities: {np.round(ours, 4)}, at most {np.abs(np.subtract(ours, scores)).max():.1e} apart"
    )
    print("Greedy outputs are equal:", model.generate(articles, SHORT) == greedy)
    summaries = model.generate(articles, 139, **PUBLISHED)
    print("Searched summaries are equal:", summaries == searched, *summaries, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
