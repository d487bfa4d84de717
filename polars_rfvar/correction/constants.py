"""Every constant in a corrected forest's errors. docs/intervals.md says how they were set."""

# A point's squared error is the rounding of the additive stage, and these.
FROM_SPREAD = 0.7  # of the jackknife, which also counts randomness that the members average away
# Of the covariance of fit and outcome, by the pairs that were found. A fit that follows noise also
# smooths away signal, and where features act in pairs they also do in ways that were not found.
FROM_LEVERAGE = 0.34, 0.46, 0.58, 0.7
FROM_UNSEEN = 7.0  # variances of the mean: an effect of 2.6 standard errors is easily missed
TERM_UNSEEN = 1.0  # the same for one feature's contribution, beside its share of the point's

# Where its basis does not span a mean, averaging removes the spread and keeps the bias.
MEAN_SPREAD = 4.0  # times the jackknife
UNSEEN_PRODUCT = 4.0  # the prior variance of a pair's effect that was not found, over its noise's


def few_units(n_units: int) -> float:
    """What widens a variance from few rows or clusters to a 95% interval of Student's t."""
    inverse = 1 / (n_units - 1)
    return (1 + inverse) * (1 + inverse * (1.25 + inverse * (1.45 + 2.8 * inverse))) ** 2


def jackknife(n_members: int) -> float:
    """What turns the variance among members, each without one fold, into that of their mean."""
    return (n_members - 1) ** 2 / n_members
