"""The verbs that read a forest as a kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field

from polars_rfvar import checks
from polars_rfvar.errors import InputError
from polars_rfvar.forest.public import Forest, model_of
from polars_rfvar.jobs.outcomes import CorrectedQuantiles, CurveQuantiles
from polars_rfvar.jobs.pairs import ForestWeights, Kernel, Quantiles
from polars_rfvar.jobs.scoring import CorrectedScoring
from polars_rfvar.jobs.shapes import ListJob, Reference, RowJob
from polars_rfvar.options import Takes, about, option, within
from polars_rfvar.parallel import Workers
from polars_rfvar.tasks import Aggregation, Caused, Labelled
from polars_rfvar.verbs.arguments import OutOfBag, Prefixed, Scored, Table
from polars_rfvar.verbs.declare import verb

_TRAIN = "The rows that the forest was trained on, in any order."


@dataclass(frozen=True)
class _Paired(Scored):
    forest: Forest
    _: KW_ONLY
    top_k: int | None = option(None, "Keep each row's largest pairs.", check=within(1))
    id: str | None = option(
        None, "A column of both tables, whose values stand for the rows' positions.", Takes.COLUMNS
    )


@dataclass(frozen=True)
class KernelOf(_Paired):
    other: Table | None = option(None, "The rows to pair with. By default, the frame's own.")


@verb(KernelOf)
def kernel(call: KernelOf, workers: Workers) -> ListJob:
    """The share of trees in which two rows reach the same leaf, for the pairs where it is not 0.

    Returns `row` and `other_row`, which are positions in the two frames, and `kernel`.
    """
    model = model_of(call.forest)
    others = Reference(None if call.other is None else "other", model.roles.feature_names)
    return Kernel(call.scoring(model, workers), others, call.id, call.top_k)


@dataclass(frozen=True)
class WeightsOf(Aggregation, _Paired):
    train: Table = field(metadata=about(_TRAIN))


@verb(WeightsOf)
def forest_weights(call: WeightsOf, workers: Workers) -> ListJob:
    """The training rows behind each prediction.

    Returns `row` and `train_row`, which are positions in the two frames, and `weight`. A row's
    weights sum to 1, and its prediction is their sum with the targets.
    """
    model = model_of(call.forest)
    scoring = call.scoring(model, workers)
    return ForestWeights(scoring, Reference("train", model.roles.names), call.id, call.top_k)


@dataclass(frozen=True)
class PredictQuantiles(Caused, Labelled, OutOfBag, Prefixed, Scored):
    forest: Forest
    train: Table = field(metadata=about(_TRAIN))
    quantiles: float | Sequence[float] = field(metadata=about("Levels from 0 to 1."))


@verb(PredictQuantiles)
def predict_quantiles(call: PredictQuantiles, workers: Workers) -> RowJob:
    """Add `quantile_<q>`: quantiles of a new outcome at the row.

    At the defaults they come from the out-of-bag residuals, scaled by the row's noise. For a plain
    forest they are quantiles of the training targets under the row's forest weights. For survival
    they are times, and null where the row's curve, or a `cause`'s incidence, does not get there.
    """
    model, asked = model_of(call.forest), call.quantiles
    model.task.require("predict_quantiles", "Use predict.")
    given = list(asked) if isinstance(asked, Iterable) else [asked]
    if not given or not all(checks.is_number(level) and 0 <= level <= 1 for level in given):
        raise InputError(f"quantiles must be numbers from 0 to 1, not {asked!r}.")
    levels = {f"quantile_{checks.number_text(level)}": level for level in map(float, given)}
    job: RowJob
    if "time" in model.task.offers:
        job = CurveQuantiles(call.scoring(model, workers, time=0), levels)
    elif isinstance(scoring := call.scoring(model, workers), CorrectedScoring):
        job = CorrectedQuantiles(scoring, levels)
    else:
        job = Quantiles(scoring, levels)
    job.reference = Reference("train", model.roles.names)
    return call.named(call.perhaps_out_of_bag(model, job))
