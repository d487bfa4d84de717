"""Log-rank scores: a row's event, less the node's hazard over its time at risk.

Their sum over a child is that test's observed minus expected events. Rows are sorted by the
target's first column: twice the time's rank, plus 1 if it is censored. With delayed entry or
several causes, the second is that of the first time after entry, and each cause then has a flag.
"""

from polars_rfvar.kernels.compiler.jit import as_int, helper
from polars_rfvar.kernels.growing.workspace import Node, Problem, Response

FIRST_CAUSE = 2


@helper
def find_entries(problem: Problem, node: Node, response: Response) -> None:
    """Find the first row at whose time each row is at risk, and the weight that joins there."""
    for i in range(node.size + 1):
        response.joining[i] = 0
    for i in range(node.size):
        low, high, entry = 0, i, node.matrix[node.rows[i] * problem.n_columns + 1]
        while low < high and entry > node.target[0]:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if node.target[middle] < entry else (low, middle)
        response.class_starts[i] = low
        response.joining[low] += response.row_weights[i] if problem.weighted else 1.0


@helper
def logrank_scores(problem: Problem, node: Node, cause: int, response: Response) -> None:
    """Fill `response.scores` for a cause, counted from 0."""
    width, scores, hazards = problem.n_columns, response.scores, response.hazards
    at_risk, events = 0.0, 0.0
    for i in range(node.size - 1, -1, -1):
        code, weight = as_int(node.target[i]), response.row_weights[i] if problem.weighted else 1.0
        at_risk += weight
        scores[i] = ~code & 1
        if width > 1:
            at_risk = max(at_risk - response.joining[i + 1], weight)
            scores[i] = node.matrix[node.rows[i] * width + FIRST_CAUSE + cause]
        events += weight * scores[i]
        first_of_time = i == 0 or as_int(node.target[i - 1]) >> 1 != code >> 1
        hazards[i + 1] = events / at_risk * first_of_time
        events *= not first_of_time
    hazards[0] = 0
    for i in range(node.size):
        hazards[i + 1] += hazards[i]
        scores[i] -= hazards[i + 1] - (hazards[response.class_starts[i]] if width > 1 else 0.0)
