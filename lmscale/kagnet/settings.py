"""What can be set about KagNet's graphs and network."""

from dataclasses import dataclass
from typing import Annotated

from lmscale.errors import UserError, require_positive
from lmscale.finetuning.settings import FileSettings


@dataclass(frozen=True)
class GraphFileSettings(FileSettings):
    graph: Annotated[
        str | None, "ConceptNet's dump, or a table with the columns head, relation and tail."
    ] = None


@dataclass(frozen=True)
class GraphSettings:
    """What a statement's schema graph holds."""

    concept_width: Annotated[int, "Size of the TransE vectors that score paths and start the GCN."] = 100
    question_concepts: Annotated[int, "Most concepts of a question; long and rare ones come first."] = 12
    answer_concepts: Annotated[int, "Most concepts of a candidate answer."] = 3
    paths: Annotated[int, "Most paths for each candidate; every pair of concepts gets its best in turn."] = 64
    threshold: Annotated[float, "Paths that score less are pruned, unless their pair has under three."] = 0.15
    fanout: Annotated[int, "A path of three edges leaves a concept by one of this many best edges."] = 100

    def __post_init__(self) -> None:
        require_positive("graph", self, "concept_width question_concepts answer_concepts paths fanout")
        if not 0 <= self.threshold <= 1:
            raise UserError(f"graph.threshold is a score from 0 to 1, not {self.threshold}.")
        if self.nodes > 2048 or self.fanout > 1000:
            raise UserError("graph.paths and graph.fanout can be at most about 1,000. Lower them.")

    @property
    def matched(self) -> int:
        return self.question_concepts + self.answer_concepts

    @property
    def nodes(self) -> int:
        return self.matched + 2 * self.paths


@dataclass(frozen=True)
class NetworkSettings:
    gcn_widths: Annotated[tuple[int, ...], "Sizes of the graph convolutions."] = (100, 50)
    lstm_width: Annotated[int, "Units of the path LSTM, in each direction."] = 128
    width: Annotated[int, "Size of the vectors of statements and pairs, and of the MLPs."] = 128
    dropout: Annotated[float, "Dropout on the encoder's vector, the concepts' and the last MLP's input."] = (
        0.3
    )

    def __post_init__(self) -> None:
        require_positive("network", self, "lstm_width width")
        if not 0 <= self.dropout < 1 or min(self.gcn_widths, default=1) < 1:
            raise UserError("network.dropout must be from 0 to below 1, and network.gcn_widths above 0.")
