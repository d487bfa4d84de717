"""Keep the features whose importance interval excludes 0, refit, and compare out-of-bag error."""

import numpy as np
import polars as pl

import polars_rfvar as rfv

rng = np.random.default_rng(0)
table = pl.DataFrame(rng.normal(size=(500, 30)), schema=[f"x{i}" for i in range(1, 31)])
table = table.with_columns(y=pl.col("x1") + pl.col("x3") - pl.col("x7") + rng.normal(size=500))

everything = rfv.fit(table, "y")
chosen = rfv.importance_ci(table, everything).filter(pl.col("conf_low") > 0)["term"].to_list()
selected = rfv.fit(table, "y", chosen)

print("Chosen:", ", ".join(chosen))
for name, forest in [("all 30 features", everything), ("those chosen", selected)]:
    print(f"Out-of-bag RMSE with {name}: {forest.summary()['rmse'].item():.3f}")
print("The same rows chose the features, so the second figure is a little optimistic.")
