import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from scipy import special

from lmscale.finetuning.distillation import TEACHER, TaughtTask
from lmscale.finetuning.shapes.choice import Choice
from lmscale.finetuning.shapes.classes import Classes
from lmscale.finetuning.shapes.number import Number
from lmscale.finetuning.shapes.span import Span
from lmscale.finetuning.shapes.tags import Tags
from lmscale.models.settings import Execution
from lmscale.objectives.base import Variables
from lmscale.objectives.distill_losses import Imitation, LossSettings, divergence, imitated_layers
from lmscale.objectives.distill_masked import TaughtMaskedLM
from lmscale.objectives.masked_lm import MaskedLM
from tests import teachers

EVERY = LossSettings(hard=2, soft=5, temperature=2, cosine=1, embedding=1, attention=1, hidden=1)
# Three texts and some padding, with the places in each that are predicted.
SEGMENTS = np.array([[1] * 5 + [2] * 4 + [0] * 3, [1] * 10 + [0] * 2])
TEXTS = [(0, slice(0, 5), [1, 3]), (0, slice(5, 9), [2]), (1, slice(0, 10), [7])]
ROWS = {
    "tokens": np.random.default_rng(0).integers(5, 60, SEGMENTS.shape),
    "types": np.array([[0, 0, 0, 1, 1] + [0] * 7, [0] * 6 + [1] * 4 + [0] * 2]),
    "positions": np.array([[*range(5), *range(4), 0, 0, 0], [*range(10), 0, 0]]),
    "segments": SEGMENTS,
    "places": np.array([[1, 3, 7], [7, 0, 0]]),
    "targets": np.array([[11, 12, 13], [14, -1, -1]]),
}


def means(objective, variables, rows):
    terms = jax.jit(
        lambda: {
            name: term.sum / term.count
            for name, term in objective.terms(variables, rows, jax.random.key(0))[0].items()
        }
    )
    return {name: float(mean) for name, mean in terms().items()}


def test_every_term_is_what_pytorch_computes_on_each_text_alone(tmp_path):
    torch = pytest.importorskip("torch", reason="compares with PyTorch")
    transformers = pytest.importorskip("transformers", reason="compares with transformers")
    functional = torch.nn.functional
    student = teachers.random_encoder(teachers.bert(layers=2, width=8), {"masked": None}, 1)
    teacher = teachers.random_encoder(teachers.bert(layers=4), {"masked": None}, 2)
    imitation = Imitation(student.model, teacher.model, EVERY)
    aides = teachers.noise(imitation.init_projections)

    def read(peer, row, span):
        tokens, types = (torch.tensor(ROWS[name][None, row, span]) for name in ("tokens", "types"))
        output = peer(tokens, token_type_ids=types, output_hidden_states=True)
        states, scores = [x[0] for x in output.hidden_states], []
        for layer, x in zip(peer.bert.encoder.layer, states, strict=False):
            own = layer.attention.self
            queries, keys = (part(x).view(len(x), 2, -1).transpose(0, 1) for part in (own.query, own.key))
            scores.append(queries @ keys.mT / queries.shape[-1] ** 0.5)
        return output.logits[0], states, scores

    def project(name, x):
        return x @ torch.tensor(aides[name]["kernel"]) + torch.tensor(aides[name]["bias"])

    peers = [
        transformers.BertForMaskedLM.from_pretrained(
            teachers.exported(weights, tmp_path / name)
        ).requires_grad_(False)
        for name, weights in (("student", student), ("teacher", teacher))
    ]
    wanted, targets = dict.fromkeys(EVERY.weights, 0.0), iter(ROWS["targets"].ravel())
    for row, span, places in TEXTS:
        (logits, states, scores), (their_logits, their_states, their_scores) = (
            read(x, row, span) for x in peers
        )
        truth = torch.tensor([next(targets) for _ in places])
        wanted["hard"] += functional.cross_entropy(logits[places], truth, reduction="sum") / 4
        softened = (logits[places] / 2).log_softmax(-1), (their_logits[places] / 2).softmax(-1)
        wanted["soft"] += 2**2 * functional.kl_div(*softened, reduction="sum") / 4
        share = len(logits) / 19
        last = project("states", states[-1]), their_states[-1]
        wanted["cosine"] += share * functional.cosine_embedding_loss(*last, torch.ones(len(logits)))
        wanted["embedding"] += share * functional.mse_loss(project("embeddings", states[0]), their_states[0])
        for m in (1, 2):
            wanted["hidden"] += share * functional.mse_loss(project("states", states[m]), their_states[2 * m])
            wanted["attention"] += share * functional.mse_loss(scores[m - 1], their_scores[2 * m - 1])

    objective = TaughtMaskedLM(MaskedLM(student.model, Execution(), student.live_vocab, 4), imitation)
    variables = Variables(
        student.params | {"heads": student.heads, "aides": aides}, teacher.params | {"heads": teacher.heads}
    )
    assert means(objective, variables, ROWS) == pytest.approx(
        {n: float(x) for n, x in wanted.items()}, rel=1e-4
    )


def test_a_student_that_equals_its_teacher_has_nothing_left_to_imitate():
    """The teacher is a decoder here, and its dropout stays off."""
    model = teachers.bert(layers=1, causal=True, kv_heads=1)
    weights = teachers.random_encoder(model, {"tokens": 3})
    imitation = Imitation(model, dataclasses.replace(model, dropout=0.5), EVERY)
    objective = TaughtTask(
        model, Execution(), Tags(("a", "b", "c")), "segments", model.vocab, imitation=imitation
    )
    tree = weights.params | {"heads": weights.heads}
    aides = nn.unbox(imitation.init_projections(jax.random.key(0)))
    rows = ROWS | {"tag": ROWS["tokens"] % 3, "word": SEGMENTS}
    found = means(objective, Variables(tree | {"aides": aides}, {TEACHER: tree}), rows)
    assert found.pop("hard") > 0.5
    assert found == pytest.approx(dict.fromkeys(EVERY.weights.keys() - {"hard"}, 0), abs=1e-5)


def kl(student, teacher, axis=-1):
    return 9 * special.rel_entr(*(special.softmax(x / 3, axis) for x in (teacher, student))).sum(axis)


SLOTS = {"example": np.array([[0, 1, -1]]), "label": np.array([[1, 0, 0]])}
ENDS = {"first": np.array([[[0], [3], [-1]]]), "last": np.array([[[2], [4], [-1]]])}
ENDS["label"] = np.array([[[1, 2], [0, 1], [0, 0]]])
WORDS = {"word": np.array([[0, 1, 2]]), "tag": np.array([[0, 3, 1]])}


@pytest.mark.parametrize(
    ("shape", "size", "rows", "expected"),
    [
        (Classes(), (1, 3, 4), SLOTS, lambda s, t: kl(s, t)[:2].sum()),
        (Choice(), (1, 3, 4), SLOTS, lambda s, t: kl(s[:2, :3], t[:2, :3]).sum()),
        (Number(), (1, 3, 1), SLOTS, lambda s, t: np.square(s - t)[:2].sum()),
        (Tags(), (1, 3, 4), WORDS, lambda s, t: kl(s, t)[1:].sum()),
        (Span(), (1, 6, 2), SLOTS | ENDS, lambda s, t: (kl(s[:3], t[:3], 0) + kl(s[3:5], t[3:5], 0)).mean()),
    ],
)
def test_soft_targets_suit_every_shape_of_task(shape, size, rows, expected):
    student, teacher = np.random.default_rng(0).normal(0, 3, (2, *size)).astype(np.float32)
    if isinstance(shape, Choice):  # it has three candidates
        student[..., 3] = teacher[..., 3] = -1e30
    losses = functools.partial(shape.losses, rows=rows)
    sums, counts = jax.jit(lambda s, t: divergence(losses, s, t, 3.0))(student, teacher)
    assert (sums[0], counts[0]) == pytest.approx((expected(student[0], teacher[0]), 2), rel=1e-4)


def test_soft_targets_pull_as_a_cross_entropy_with_the_teacher_does():
    student, teacher = np.random.default_rng(1).normal(0, 3, (2, 1, 3, 4)).astype(np.float32)
    losses = functools.partial(Classes().losses, rows=SLOTS)
    gradient = jax.jit(jax.grad(lambda s: divergence(losses, s, teacher, 2.0).sums.sum()))(student)
    wanted = 2 * (special.softmax(student / 2, -1) - special.softmax(teacher / 2, -1))
    np.testing.assert_allclose(gradient, wanted * (SLOTS["example"] >= 0)[..., None], atol=1e-6)


def test_layer_m_of_four_imitates_layer_3m_of_twelve():
    assert [layer + 1 for layer in imitated_layers(4, 12)] == [3, 6, 9, 12]
