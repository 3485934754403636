"""The models that both trainers are timed on."""

from dataclasses import dataclass

from lmscale.data.settings import DataSettings


@dataclass(frozen=True)
class Case:
    layers: int
    width: int
    heads: int
    vocab: int
    batch: int
    length: int
    pieces: int  # of the tokenizer; the model computes all `vocab` logits regardless
    timed_steps: int  # of the throughput measure
    untimed_steps: int = 5
    race_steps: int = 0  # the baseline's run whose final loss is the goal; 0 for no race
    rates: tuple[float, ...] = ()  # the baseline gets the best of these
    validation_tokens: int = 2**17
    rounds: int = 1  # short measures are repeated in turn, and each side keeps its fastest

    def data(self, source: str) -> DataSettings:
        return DataSettings(source=source, vocab_size=self.pieces)


CASES = {
    "cpu": {
        "1M": Case(
            4, 128, 4, 2048, 16, 128, 2048, 100, race_steps=1000, rates=(1e-3, 2e-3, 4e-3, 8e-3), rounds=3
        ),
        "5M": Case(6, 256, 4, 2048, 16, 128, 2048, 40, race_steps=400, rates=(5e-4, 1e-3, 2e-3, 4e-3)),
        "124M": Case(12, 768, 12, 50257, 4, 512, 2048, 4, untimed_steps=4, validation_tokens=512),
    },
    "gpu": {
        "30M": Case(6, 384, 6, 50257, 64, 1024, 50257, 200, 20, 1000, (1e-3, 2e-3, 4e-3, 8e-3), 2**20),
        "124M": Case(12, 768, 12, 50257, 64, 1024, 50257, 100, 20, 1000, (4e-4, 8e-4, 1.6e-3, 3.2e-3), 2**20),
        "1.3B": Case(24, 2048, 16, 50257, 8, 2048, 50257, 30, 5, validation_tokens=2**14),
    },
}
