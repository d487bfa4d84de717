"""Every constant in a corrected forest's errors. docs/intervals.md says how they were set."""

# A point's squared error is the rounding of the additive stage, and these.
FROM_SPREAD = 0.7  # of the jackknife, which also counts randomness that the members average away
FROM_LEVERAGE = 0.45  # of the covariance of fit and outcome: a fit that follows noise also smooths
FROM_UNSEEN = 3.0  # variances of the mean: an effect under two standard errors is shrunk away

# Where its basis does not span a mean, averaging removes the spread and keeps the bias.
MEAN_SPREAD = 4.0  # times the jackknife


def jackknife(n_members: int) -> float:
    """What turns the variance among members, each without one fold, into that of their mean."""
    return (n_members - 1) ** 2 / n_members
