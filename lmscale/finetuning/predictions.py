"""The files of predictions that a run leaves."""

import json
import logging
from collections.abc import Sequence

from etils import epath

from lmscale import files
from lmscale.finetuning.records import Item
from lmscale.finetuning.shapes.base import Prediction
from lmscale.finetuning.splits import PREDICT

logger = logging.getLogger(__name__)


def write_predictions(
    folder: epath.Path,
    split: str,
    items: Sequence[Item],
    predictions: Sequence[Prediction],
    predict_file: str | None,
) -> None:
    """Those for an unlabelled file are named after it, so that they do not replace another's."""
    source = epath.Path(predict_file or "").name.removesuffix(".gz").removesuffix(".jsonl")
    path = folder / "predictions" / (f"for_{source}.jsonl" if split == PREDICT else f"{split}.jsonl")
    lines = (
        {"id": item.id, **own, **({} if split == PREDICT else {"answer": item.answer}), "input": item.texts}
        for item, own in zip(items, predictions, strict=True)
    )
    files.write_atomically(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
    logger.info("Predictions: %s", path)
