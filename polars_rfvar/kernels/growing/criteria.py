"""The criteria that a task can choose from. Each prepares a node, and then scores its cuts."""

from polars_rfvar.kernels.compiler.jit import inlined
from polars_rfvar.kernels.compiler.pointers import Pointer
from polars_rfvar.kernels.growing.columns import column_gains, prepare_columns
from polars_rfvar.kernels.growing.gains import class_gains, squared_error_gains
from polars_rfvar.kernels.growing.logrank import FIRST_CAUSE, find_entries, logrank_scores
from polars_rfvar.kernels.growing.response import (
    Whole,
    find_classes,
    group_classes,
    quantize_scores,
    quantize_weights,
)
from polars_rfvar.kernels.growing.sums import Cuts
from polars_rfvar.kernels.growing.workspace import (
    ENTROPY,
    GINI,
    LOGRANK,
    SUMMED_ERROR,
    Node,
    Problem,
    Response,
    Workspace,
)


@inlined
def _has_columns(problem: Problem) -> bool:
    several_causes = problem.criterion == LOGRANK and problem.n_columns > FIRST_CAUSE + 1
    return several_causes or problem.criterion == SUMMED_ERROR


@inlined
def prepare_response(problem: Problem, node: Node, response: Response, stream: Pointer) -> Whole:
    """Fill `response` for a node."""
    weighted, criterion = problem.weighted, problem.criterion
    weight = quantize_weights(node, problem.weight, response) if weighted else float(node.size)
    if criterion == LOGRANK and problem.n_columns > 1:
        find_entries(problem, node, response)
    if _has_columns(problem):
        return prepare_columns(problem, node, weight, response, stream)
    scores, n_classes, explainable = node.target, 0, 0.0
    if criterion == LOGRANK:
        logrank_scores(problem, node, 0, response)
        scores = response.scores
    elif criterion == GINI or criterion == ENTROPY:
        n_classes = find_classes(node, response.class_starts)
        if n_classes == 1 or not problem.any_categorical:
            return Whole(n_classes > 1, 0.0, weight, n_classes, 0.0)
        explainable = group_classes(n_classes, criterion == ENTROPY, weighted, response, stream)
        scores = response.scores
    unit, value, squares = quantize_scores(scores, node.size, weighted, response)
    if n_classes == 0:
        explainable = squares * node.size / weight
    return Whole(unit > 0, value, weight, n_classes, explainable)


@inlined
def score_cuts(problem: Problem, node: Node, whole: Whole, cuts: Cuts, work: Workspace) -> None:
    """Fill `work.batch.gains` and `work.batch.counts`."""
    response, batch, criterion = work.response, work.batch, problem.criterion
    if criterion == GINI or criterion == ENTROPY:
        class_gains(problem, node, whole, cuts, criterion == ENTROPY, response, batch)
    elif _has_columns(problem):
        column_gains(problem, node, whole, cuts, response, batch)
    else:
        squared_error_gains(problem, node, whole, cuts, response, batch)
