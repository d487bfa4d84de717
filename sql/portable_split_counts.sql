-- How often a saved forest's plain trees split on each feature, with DuckDB alone.
--
--   SET VARIABLE model = 'price.parquet';
WITH
trees AS (FROM read_parquet(getvariable('model'))),
features AS (
    SELECT unnest(range(len(names))) AS feature, unnest(names) AS term
    FROM (SELECT header ->> '$.roles.features[*].name' AS names FROM trees WHERE header IS NOT NULL)
),
splits AS (SELECT tree, unnest(feature) AS feature FROM trees WHERE stage = 0)
SELECT term, count(tree) AS n_splits, count(DISTINCT tree) AS n_trees
FROM features LEFT JOIN splits USING (feature)
GROUP BY term
ORDER BY n_splits DESC, encode(term) ASC;
