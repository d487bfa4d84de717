"""Every constant in a calibrated variance. `python benchmarks/constants.py` audits them.

A ratio is a prediction's sampling variance over v, the variance among its trees.
"""

# The prior for a forest's ratio is Student's t on its logarithm, with this centre and scale. It
# is wide, and matters only with few rows or trees.
TYPICAL_RATIO, PRIOR_WIDTH = 0.05, 0.6

# A noisy standard error covers too seldom. A prediction rests on about m = leaf size / ratio rows,
# which can be three or four, so its variance is widened by 1 + FEW_ROWS / m², within these limits.
FEW_ROWS, LEAST_ALLOWANCE, MOST_ALLOWANCE = 15, 1.05, 2.0

# A point's variance goes with sqrt(v) times its neighbours' error. This share of sqrt(v) is added
# to that error, so that trees which disagree never get a variance of 0.
SPREAD_SHARE = 0.1

# How far a point's true variance strays from the pooled one, as a share of it. The point's own
# estimate is trusted by stray² / (stray² + its scatter²). A method asked for by name gets more.
POOLED_STRAY, NAMED_STRAY = 0.2, 0.4

# Differences and means cancel much of the trees' own noise, so their ratios are larger than a
# point's. These multiples are the means of their exponential priors.
CONTRAST_MULTIPLE, AVERAGE_MULTIPLE = 1.7, 9.0
SUM_ALLOWANCE = 1.1  # their variances are themselves noisy, which costs coverage

# By Hoeffding, a forest's variance is at most k/n of one tree's. This allows for the noise in v.
BOUND_SLACK = 1.25

NOISE_FLOOR = 0.02  # of the mean error: no row's `predict_interval` is scaled by less
MOST_SHARED = 0.9  # the most correlation that `covariance` gives rows which share no leaf
