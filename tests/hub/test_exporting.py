import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from lmscale import cli, files
from lmscale.data.tokenizer import ByteTokenizer, SentencePieceTokenizer
from lmscale.errors import UserError
from lmscale.hub.exporting import export_model
from lmscale.hub.importing import Checkpoint
from lmscale.loading import find_model
from lmscale.models.settings import ModelSettings
from lmscale.parallel import hosts
from tests.tiny_models import hub_folder, random_weights

LLAMA = {"positions": "rotary", "norm": "rms", "gated": True, "activation": "silu", "bias": False}
CORPUS = ["the theatre's there,  and then the   other\n\n\taaaa aaa banana né 漢字 <unk> <0x41> 1234 "] * 20


@pytest.fixture
def folder(tmp_path):
    return epath.Path(tmp_path / "exported")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"window": 16, "dropout": 0.1, "rotary_base": 5.0}),
        ("gpt2", {"bias": False, "kv_heads": 2, "tied": False, "mup_base_width": 8, "activation": "gelu"}),
        ("openai-gpt", {"post_norm": True, "mup_base_width": 16, "tied": False}),
        ("gpt2", {"lora_rank": 2, "lora_scale": 0.5, "shared": "mlp"}),
        ("gpt_neo", {"window": 5, "bias": False, "layers": 3}),
        ("gpt_neox", {"positions": "rotary", "rotary_fraction": 0.5, "rotary_base": 20}),
        ("gpt_neox", {"positions": "rotary", "parallel_block": True, "tied": False}),
        ("llama", LLAMA | {"kv_heads": 2, "rotary_base": 20.0, "bias": True}),
        (
            "qwen3",
            LLAMA | {"qk_norm": True, "gated": False, "activation": "relu_squared", "mup_base_width": 8},
        ),
    ],
)
def test_transformers_computes_our_logits(model_type, settings, folder, transformers, logit_error):
    weights = random_weights(**settings)
    export_model(weights, ByteTokenizer(), folder, shard_bytes=40_000)
    peer, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert peer.config.model_type == model_type
    assert not any(problems.values())
    assert logit_error(weights, peer) < 1e-4
    text = "né \n🦉"
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == list(text.encode())


def test_import_undoes_export(folder):
    weights = random_weights(**LLAMA, vocab_size=384, live_vocab=384)
    export_model(weights, ByteTokenizer(), folder, start_token=True)
    source = find_model(folder)
    assert jax.tree.all(jax.tree.map(np.array_equal, source.read_weights(None).params, weights.params))
    assert source.uses_start_token(None)
    assert source.tokenizer.encode(["a<|endoftext|>"]) == ByteTokenizer().encode(["a<|endoftext|>"])
    assert source.tokenizer.byte_lengths.tolist() == ByteTokenizer().byte_lengths.tolist()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"norm": "rms"}, "model.norm=rms"),
        ({"qk_norm": True}, "model.qk_norm=True"),
        ({"window": 4}, "model.window=4; GPTNeoForCausalLM cannot have model.bias=True"),
        ({"post_norm": True, "mlp_width": 40}, "model.mlp_width=40"),
        ({"gated": True, "width": 20}, "model.gated=True"),
        (LLAMA | {"rotary_fraction": 0.5}, "model.rotary_fraction=0.5"),
        (LLAMA | {"window": 4}, "model.window=4"),
        ({"causal": False}, "GPT2LMHeadModel cannot have model.causal=False"),
        ({"adapter_width": 4}, "model.adapter_width=4"),
        ({"encoder_layers": 1}, "model.encoder_layers=1"),
        ({"embedding_norm": True}, "model.embedding_norm=True"),
        ({"scale_embedding": True}, "model.scale_embedding=True"),
        ({"segment_types": 2}, "model.segment_types=2"),
        ({"embedding_width": 8, "tied": False}, "model.embedding_width=8"),
        ({"positions": "sinusoidal"}, "model.positions=sinusoidal"),
        ({"positions": "relative", "memory": 8}, "model.positions=relative or model.memory=8"),
        ({"body": "lstm", "causal": False, "heads": None, "tied": False}, "model.body=lstm"),
    ],
)
def test_the_rest_are_refused_by_name(settings, named, folder):
    with pytest.raises(UserError, match=named):
        export_model(random_weights(**settings), ByteTokenizer(), folder)
    assert not folder.exists()


def test_a_setting_that_export_has_never_heard_of_must_be_at_its_default(folder):
    newer = dataclasses.make_dataclass(
        "Newer", [("novelty", float, 0.0)], bases=(ModelSettings,), frozen=True
    )
    with pytest.raises(UserError, match=r"model\.novelty=30"):
        export_model(random_weights(newer, novelty=30), ByteTokenizer(), folder)
    assert export_model(random_weights(newer), ByteTokenizer(), folder).architecture.model_type == "gpt2"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_tokenizers_keep_their_ids(kind, folder, transformers):
    ours = ByteTokenizer() if kind == "bytes" else SentencePieceTokenizer.train(CORPUS, 340)
    export_model(random_weights(vocab_size=340, live_vocab=ours.vocab_size), ours, folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.end_id)
    assert set(theirs("a")) == {"input_ids", "attention_mask"}
    words = st.sampled_from([*CORPUS[0].split(), " ", "  ", "\n", "a", "▁", "\0", "<|endoftext|>"])

    @given(st.lists(words | st.text(max_size=3), min_size=10).map("".join))
    def check(text):
        ids = theirs(text).input_ids
        assert ids == ours.encode([text])[0]
        assert theirs.decode(ids) == text

    check()


def test_a_hub_tokenizer_and_the_start_token_survive(folder, transformers):
    from lmscale.data.tokenizer import HubTokenizer

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 290, show_progress=False, special_tokens=["</s>"])
    ours = HubTokenizer(tokenizers.Tokenizer.from_str(trained.to_str()), 0)
    export_model(random_weights(**LLAMA, live_vocab=ours.vocab_size), ours, folder, start_token=True)
    text = CORPUS[0] + "</s>the"
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == [0, *ours.encode([text])[0]]


def test_nothing_is_overwritten(folder):
    export_model(random_weights(), ByteTokenizer(), folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    export_model(random_weights(), ByteTokenizer(), folder)
    for target in (folder, folder / "config.json", folder.parent):
        with pytest.raises(UserError, match="overwrites nothing"):
            export_model(random_weights(layers=1), ByteTokenizer(), target)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert json.loads(before[folder / "config.json"])["vocab_size"] == 257


def test_a_full_disk_leaves_no_part_behind(folder, monkeypatch):
    write = files.write_atomically

    def fill_up(path, content):
        if path.name == "config.json":
            raise OSError("No space left on device")
        write(path, content)

    monkeypatch.setattr(files, "write_atomically", fill_up)
    with pytest.raises(OSError, match="No space"):
        export_model(random_weights(), ByteTokenizer(), folder)
    assert not list(folder.iterdir())


def test_an_export_that_was_killed_is_finished_by_the_same_command_and_no_other(
    folder, tmp_path, monkeypatch
):
    write, killed = files.write_atomically, tmp_path / "killed"

    def keep_what_a_kill_leaves(path, content):
        if path.name == "config.json":
            shutil.copytree(folder, killed)
            (killed / ".config.json.1.partial").write_text("{")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", keep_what_a_kill_leaves)
        export_model(random_weights(), ByteTokenizer(), folder)
    with pytest.raises(UserError, match="overwrites nothing"):
        export_model(random_weights(), ByteTokenizer(), epath.Path(killed), start_token=True)
    export_model(random_weights(), ByteTokenizer(), epath.Path(killed))
    whole, finished = ({path.name: path.read_bytes() for path in own.iterdir()} for own in (folder, killed))
    assert finished == whole


def test_every_host_reads_the_weights_since_orbax_waits_for_them_all(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(Checkpoint, "read_weights", lambda checkpoint: read.append(checkpoint.name))
    monkeypatch.setattr(hosts, "from_primary", lambda _: None)  # as on any host but the first
    model = hub_folder(tmp_path / "model")
    assert cli.execute([f"--config=export.py:{model}", f"--workdir={tmp_path / 'export'}"]) == 0
    assert read == [model] and not (tmp_path / "export").exists()
