import json

import numpy as np
import pytest
import safetensors.numpy

import lmscale
from lmscale.cli import execute
from lmscale.errors import UserError
from tests.hub import peers

KIND, SOURCE, TARGET = "ForConditionalGeneration", "The cat sat", " on the mat"


def their_logprob(peer, tokenizer, start):
    import torch

    source, target = tokenizer(SOURCE).input_ids, tokenizer(TARGET, add_special_tokens=False).input_ids
    with torch.no_grad():
        logits = peer(torch.tensor([source]), decoder_input_ids=torch.tensor([[*start, *target[:-1]]])).logits
    return logits[0, len(start) - 1 :].log_softmax(-1)[range(len(target)), target].sum().item()


@pytest.mark.parametrize("start", [(2, 0), (2,)])
def test_scores_equal_transformers_after_import_and_after_export(start, transformers, tmp_path):
    peer = peers.save_peer(transformers, tmp_path, "Bart", KIND)
    rules = dict(zip(("decoder_start_token_id", "forced_bos_token_id"), start, strict=False))
    (tmp_path / "generation_config.json").write_text(json.dumps(rules))
    model = lmscale.load(tmp_path)
    assert model.weights.decoder_start == start
    assert execute([f"--config=export.py:{tmp_path}", f"--workdir={tmp_path / 'out'}"]) == 0
    again = peers.load_export(transformers, tmp_path / "out", f"Bart{KIND}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    (scored,) = model.score([(SOURCE, TARGET)])
    for each in (peer, again):
        assert scored.logprob == pytest.approx(their_logprob(each, tokenizer, start), rel=1e-5)
    assert again.generation_config.forced_bos_token_id == rules.get("forced_bos_token_id")


def test_an_output_bias_is_not_dropped(transformers, tmp_path):
    peers.save_peer(transformers, tmp_path, "Bart", KIND)
    path, bias = tmp_path / "model.safetensors", {"final_logits_bias": np.ones((1, 290), np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()) | bias, path)
    with pytest.raises(UserError, match=r"must be zero.*final_logits_bias"):
        lmscale.load(tmp_path)
