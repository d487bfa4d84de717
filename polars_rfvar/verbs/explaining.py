"""Why a row got its prediction, and whether it is like the training rows."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

from polars_rfvar.forest.public import Forest, GroupedForests, model_of
from polars_rfvar.jobs.explanations import Explainer
from polars_rfvar.jobs.grouped import ByGroup
from polars_rfvar.jobs.novelty import Novelty
from polars_rfvar.jobs.shapes import RowJob, StreamedListJob
from polars_rfvar.options import Takes, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.verbs.arguments import Prefixed, Threaded, WithErrors
from polars_rfvar.verbs.declare import verb


@dataclass(frozen=True)
class Explain(WithErrors):
    forest: Forest
    top_k: int | None = option(
        None, 'Keep each row\'s largest terms, and total the rest as `"(other)"`.', check=within(1)
    )
    _: KW_ONLY
    id: str | None = option(None, "A column whose values stand for positions.", Takes.COLUMNS)


@verb(Explain)
def explain(call: Explain, workers: Workers) -> StreamedListJob:
    """Split each row's prediction into Shapley contributions, with their errors.

    Returns `row`, `term`, the feature's `value` as text, and the four columns. A row's estimates,
    with that of the term `"(baseline)"`, sum to its prediction. A lazy frame stays lazy.
    """
    model = model_of(call.forest)
    if model.settings.has_errors or call.asks_for_plain_trees or model.correction:
        return Explainer(*call.errors(model, workers), call.top_k, call.id)
    return Explainer(call.scoring(model, workers), None, call.top_k, call.id)


@dataclass(frozen=True)
class NoveltyOf(Prefixed, Threaded):
    forest: Forest | GroupedForests


@verb(NoveltyOf)
def novelty(call: NoveltyOf, workers: Workers) -> RowJob:
    """Add `novelty`, the share of training rows that are less unusual, and `novel_features`.

    It looks for values out of range, unexpected nulls, unseen labels and unusual combinations.
    Rows like the training ones score evenly from 0 to 1. Above 0.95, `novel_features` names the
    causes, the strongest first.
    """
    build = partial(Novelty, workers=workers)
    if isinstance(call.forest, GroupedForests):
        return call.named(ByGroup(call.forest, build, "missing"))
    return call.named(build(model_of(call.forest)))
