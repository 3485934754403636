import json
import os
import pathlib
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest

from lmscale.parallel.mesh import MeshShape, build_mesh

HOST = """
import dataclasses, json, pickle, sys
import jax

jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]),
    cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
)

from lmscale.data.tokenizer import ByteTokenizer
from lmscale.evaluation.model import Model
from lmscale.models.transformer import abstract_params
from lmscale.parallel.mesh import MeshShape, build_mesh
from lmscale.parallel.sharding import shardings_of

weights, prompts = pickle.load(open(sys.argv[3], "rb"))
mesh = build_mesh(MeshShape(1, 2, 2))
spread = lambda array, sharding: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
params = jax.tree.map(spread, weights.params, shardings_of(abstract_params(weights.model), mesh))
model = Model(dataclasses.replace(weights, params=params), ByteTokenizer(), mesh, batch_tokens=32)
results = []
for some in (prompts, prompts[:1]):
    results.append([[s.logprob for s in model.score([(text, "ab") for text in some])], model.generate(some, 6)])
json.dump(results, open(sys.argv[4], "w"))
"""


def test_eight_devices_equal_one(make_plain, texts):
    plain = make_plain("rotary-grouped-banded")
    one, eight = plain.model(), plain.model(build_mesh(MeshShape(2, 2, 2)), batch_tokens=32)
    for prompts in (texts(41, 50), ["a"]):
        pairs = [(text, "ab") for text in prompts]
        for ours, expected in zip(eight.score(pairs), one.score(pairs), strict=True):
            assert ours.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert eight.generate(prompts, 6, ["w"], beams=3) == one.generate(prompts, 6, ["w"], beams=3)


def test_two_hosts_with_sharded_weights_each_get_every_result(plain, texts, tmp_path):
    prompts = texts(11, 40)
    (tmp_path / "input").write_bytes(pickle.dumps((plain.weights, prompts)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(index), tmp_path / "input", tmp_path / str(index)],
            cwd=pathlib.Path(__file__).parents[3],
            env=os.environ
            | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"},
        )
        for index in range(2)
    ]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (json.loads((tmp_path / str(index)).read_text()) for index in range(2))
    assert first == second
    for some, (logprobs, outputs) in zip((prompts, prompts[:1]), first, strict=True):
        np.testing.assert_allclose(logprobs, [plain.score(text, "ab")[0] for text in some], atol=1e-4)
        assert outputs == [plain.greedy(text, 6) for text in some]
