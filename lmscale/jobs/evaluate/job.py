"""Scores finished models on one suite of tasks, and reports them side by side."""

import contextlib
import dataclasses
import functools
import gc
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from etils import epath
from jax.sharding import Mesh

from lmscale import files, results
from lmscale.data import sources
from lmscale.data.documents import read_documents
from lmscale.data.settings import DataSettings
from lmscale.errors import UserError
from lmscale.evaluation.methods import Generate, Perplexity
from lmscale.evaluation.stops import stop_table
from lmscale.evaluation.suite import EvalSettings, Suite, load_suite
from lmscale.jobs.configuring.fields import flatten
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.evaluate import workdir as evaluate_workdir
from lmscale.jobs.running.score_table import print_scores
from lmscale.loading import Precision, Source, find_model, short_names
from lmscale.parallel import hosts
from lmscale.parallel.mesh import MeshSettings, inference_mesh
from lmscale.report.build import ReportSettings, build_report
from lmscale.results import Experiment, RunSummary
from lmscale.scaling.accounting import count_params
from lmscale.training.memory import require_inference_fits

logger = logging.getLogger(__name__)

SOME_FAILED = 3


@dataclass(frozen=True)
class Settings:
    models: Annotated[tuple[str, ...], "Runs' folders, Hugging Face folders or hub names."] = ()
    precision: Annotated[Precision | None, "By default a run's own, and float32 for an import."] = None
    batch_tokens: Annotated[int | None, "Tokens that a device computes at once; lower it to save memory."] = (
        None
    )
    eval: EvalSettings = field(default_factory=EvalSettings)
    data: DataSettings = field(default_factory=DataSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    def __post_init__(self) -> None:
        if not self.models:
            raise UserError("Name the models to score, as in --config=configs/evaluate.py:MODEL,MODEL.")
        if not self.eval.tasks:
            raise UserError("Name the tasks, as in --config.eval.tasks=lambada,arc_easy.")
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise UserError(f"batch_tokens must be above 0, not {self.batch_tokens}.")
        if self.eval.every is not None:
            raise UserError("eval.every is for training; evaluate scores each model once.")
        if self.eval.contamination != (self.data.source is not None):
            raise UserError(
                "Set eval.contamination and data.source together: the check looks for each item in that text."
            )


def workdir_of(request: Request) -> epath.Path:
    """By default each set of models and settings has a folder of its own."""
    if not request.workdir_is_default:
        return request.workdir
    settings = request.settings(Settings)
    models = [name.strip() for name in settings.models]
    scoring = [dataclasses.asdict(settings.eval), dataclasses.asdict(settings.data), settings.precision]
    key = files.fingerprint([models, scoring, _asked_start_token(request)])
    return request.workdir / f"{next(short_names(models[0]))}-{key[:8]}"


@dataclass(frozen=True)
class Evaluation:
    """All that the models of one command have in common."""

    settings: Settings
    suite: Suite
    corpus: Sequence[sources.Source]  # for the contamination check

    @functools.cached_property
    def fingerprint(self) -> str:
        corpus = [[source.identity for source in self.corpus], dataclasses.asdict(self.settings.data)]
        return files.fingerprint([self.suite.fingerprint, self.settings.precision, self.corpus and corpus])

    def training_texts(self) -> Iterator[str]:
        for source in self.corpus:
            yield from read_documents(source, self.settings.data, Counter())

    def score(self, source: Source, mesh: Mesh, folder: epath.Path) -> RunSummary:
        settings = self.settings
        summary = _describe(folder.name, source, settings.precision or source.precision, self.fingerprint)
        logger.info("%s: %s parameters, in %s", source.origin, f"{summary.params:,}", summary.precision)
        hosts.doing(f"scoring {summary.name}", may_take_long=True)
        try:
            model = source.load(
                precision=settings.precision,
                start_token=settings.eval.start_token,
                mesh=mesh,
                batch_tokens=settings.batch_tokens,
            )
            texts = self.training_texts if self.corpus else None
            scores = self.suite.evaluate(model, folder, texts, write=hosts.is_primary())
            summary = dataclasses.replace(summary, status="finished", scores=tuple(scores))
        except UserError as error:
            logger.error("%s failed: %s", summary.name, error)
            summary = dataclasses.replace(summary, status="failed", reason=str(error))
        hosts.from_primary(lambda: results.write_summary(folder, summary))
        return summary


def run(request: Request) -> int:
    settings, workdir = request.settings(Settings), workdir_of(request)
    hosts.from_primary(lambda: evaluate_workdir.require_own(workdir))
    hosts.doing("finding models and tasks", may_take_long=True)
    models = list({source.origin: source for source in map(find_model, settings.models)}.values())
    for source in models:
        source.require_language_model()
    meshes = [inference_mesh(source.model, settings.mesh) for source in models]
    for source, mesh in zip(models, meshes, strict=True):
        require_inference_fits(source.origin, source.model, mesh)
    evaluation = _prepare(settings, models, _asked_start_token(request))
    experiment = Experiment("evaluate", request.command, report=dataclasses.asdict(settings.report))

    with contextlib.ExitStack() as stack:

        def begin() -> list[str]:
            stack.enter_context(files.locked(workdir))
            evaluate_workdir.require_own(workdir)  # Again, since finding the models may have taken long.
            origins = [source.origin for source in models]
            return evaluate_workdir.begin(workdir, experiment, origins, evaluation.fingerprint)

        summaries = []
        for name, source, mesh in zip(hosts.from_primary(begin), models, meshes, strict=True):
            summaries.append(evaluation.score(source, mesh, workdir / name))
            gc.collect()  # the next model may need this one's memory
        hosts.from_primary(lambda: _finish(workdir, summaries))
    return SOME_FAILED if any(summary.status == "failed" for summary in summaries) else 0


def _prepare(settings: Settings, models: Sequence[Source], start_token: bool | None) -> Evaluation:
    scoring = dataclasses.replace(settings.eval, start_token=_common_start_token(models, start_token))
    suite = load_suite(scoring)
    for source in models:
        _require_scorable(source, suite)
    mixture = sources.parse_mixture(settings.data.source) if scoring.contamination else []
    corpus = [sources.locate(name, settings.data.data_dir) for name, _ in mixture]
    return Evaluation(dataclasses.replace(settings, eval=scoring), suite, corpus)


def _asked_start_token(request: Request) -> bool | None:
    given = "eval.start_token" in {**flatten(request.config), **request.overrides}
    return request.settings(Settings).eval.start_token if given else None


def _common_start_token(models: Sequence[Source], asked: bool | None) -> bool:
    examples = {source.uses_start_token(asked): source.origin for source in models}
    if len(examples) > 1:
        raise UserError(
            f"{examples[True]} has a start token before its prompts and {examples[False]} does not. "
            "Choose for all of them with --config.eval.start_token=True or False."
        )
    return True in examples


def _require_scorable(source: Source, suite: Suite) -> None:
    """Finds now what would otherwise stop this model after the earlier ones have been scored."""
    context = source.model.context
    for entry in suite.entries:
        method = entry.trials[0].form.method
        try:
            if isinstance(method, Generate):
                stop_table(source.tokenizer, method.stop)
            if source.tokenizer.end_id is None and (
                isinstance(method, Perplexity) or suite.settings.start_token
            ):
                raise UserError("That needs a start token, and its tokenizer has no end-of-text token.")
            if isinstance(method, Perplexity) and (suite.settings.stride or 0) > context:
                raise UserError(f"eval.stride is above its context of {context}.")
        except UserError as error:
            raise UserError(f"{source.origin} cannot do {entry.task.name}. {error}") from error


def _describe(name: str, source: Source, precision: str, scored_with: str) -> RunSummary:
    count = count_params(source.model)
    summary = RunSummary(
        name, name, "running", count.total, count.no_embedding, precision, scored_with=scored_with
    )
    trained = results.read_summary(source.run_folder) if source.run_folder else None
    if trained is None:
        return summary
    size = trained.size if name == trained.name else name
    summary = dataclasses.replace(summary, size=size, seed=trained.seed, variant=trained.variant)
    if trained.status == "finished":
        return dataclasses.replace(summary, tokens=trained.tokens, flops=trained.flops)
    return summary  # its latest checkpoint is not where its counts stand


def _finish(workdir: epath.Path, summaries: Sequence[RunSummary]) -> None:
    print_scores(summaries)
    build_report(workdir)
    logger.info("Report: %s", workdir / "report.html")
