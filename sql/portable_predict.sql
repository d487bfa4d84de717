-- Point predictions of a saved regression forest, with DuckDB alone. It takes numeric, Boolean and
-- text features. For two classes it gives the chance of the header's second class.
--
--   SET VARIABLE model = 'price.parquet';
--   SET VARIABLE input = 'listings';   -- a table or a file
--
-- Returns row_index, counted from 0 in the input's order, and estimate.
WITH RECURSIVE
stored AS (FROM read_parquet(getvariable('model'))),
facts AS (
    SELECT header, (header ->> '$.correction.n_members')::INTEGER AS n_members,
        (header ->> '$.correction.n_stages[0]')::INTEGER AS n_stages,
        coalesce(json_array_length(header -> '$.centring_stages'), 0) AS n_centring,
        (header ->> '$.roles.task.centre')::DOUBLE AS centre,
        (header ->> '$.correction.outputs[0].floor')::DOUBLE AS lowest,
        (header ->> '$.correction.outputs[0].ceiling')::DOUBLE AS highest
    FROM stored WHERE header IS NOT NULL
),
-- A corrected forest's estimate comes from the stages that follow the plain trees.
trees AS (
    SELECT stored.* FROM stored, facts
    WHERE CASE WHEN n_stages IS NULL THEN stage = 0 OR n_centring = 0
        ELSE stage BETWEEN 1 AND n_stages END
),
features AS (
    SELECT unnest(range(len(listed))) AS feature, unnest(listed, max_depth := 2),
        unnest(spans).stand_ins AS stand_ins
    FROM (
        SELECT from_json(header -> '$.roles.features',
            '[{"name": "VARCHAR", "kind": "VARCHAR", "levels": ["VARCHAR"], "origin": "HUGEINT"}]'
        ) AS listed,
        from_json(header -> '$.correction.spans', '[{"stand_ins": ["DOUBLE"]}]') AS spans
        FROM facts)
),
-- A tree numbers its splits from 0, and then its leaves.
splits AS MATERIALIZED (
    SELECT * EXCLUDE (n_levels), sum(n_levels) OVER (PARTITION BY stage, tree ORDER BY node ASC)::BIGINT
        AS last_level, n_levels
    FROM (
        SELECT stage, tree, unnest(range(len(feature))) AS node, unnest(feature) AS feature,
            unnest(threshold) AS threshold, unnest(missing_left) AS missing_left,
            unnest("left") AS left_child, unnest("right") AS right_child, unnest(n_levels) AS n_levels
        FROM trees)
),
rules AS MATERIALIZED (
    SELECT splits.*, trees.levels[last_level - splits.n_levels + 1 : last_level] AS right_levels
    FROM splits JOIN trees USING (stage, tree)
),
leaves AS (
    SELECT stage, tree, len(feature) + unnest(range(len(size))) AS node, unnest(value) AS value,
        coalesce(unnest(weight), 1) AS weight
    FROM trees
    WHERE CASE WHEN len(value) = len(size) AND (SELECT header ->> '$.roles.task.baseline' FROM facts) IS NULL
        THEN true
        ELSE error('This query needs one value a leaf. Use rf_predict.') END
),
numbered AS MATERIALIZED (
    SELECT row_number() OVER () - 1 AS row_index, struct_pack(*COLUMNS(*)) AS cells
    FROM query_table(getvariable('input'))
),
-- A row for each cell. A category becomes its level's position, and a missing value NULL.
given AS MATERIALIZED (
    SELECT row_index, feature, stand_ins, CASE
        WHEN cell.value IS NULL AND NOT list_contains(json_keys(to_json(cells)), name)
            THEN error('The input lacks the column ' || name)
        WHEN kind = 'category' THEN list_position([encode(level) FOR level IN levels], encode(cell.value ->> '$'))
        WHEN kind = 'number' AND origin = 0 THEN nullif(cell.value::DOUBLE, 'NaN'::DOUBLE)
        WHEN kind != 'empty' THEN error('This query cannot read ' || name || '. Use rf_predict.')
    END AS x
    FROM numbered CROSS JOIN features,
        LATERAL (SELECT to_json(cells) -> ('/' || replace(replace(name, '~', '~0'), '/', '~1')) AS value) cell
),
-- A value that was never missing in training is averaged over its stand-ins.
versions AS MATERIALIZED (
    SELECT row_index, unnest(range(greatest(max(len(stand_ins)) FILTER (x IS NULL), 1))) AS version
    FROM given GROUP BY row_index
),
cells AS MATERIALIZED (
    SELECT row_index, version, feature, coalesce(x, stand_ins[version + 1]) AS x
    FROM given JOIN versions USING (row_index)
),
walk AS (
    SELECT row_index, version, stage, tree, 0::BIGINT AS node FROM versions, trees
    UNION ALL
    SELECT row_index, version, stage, tree, CASE
        WHEN CASE
            WHEN x IS NULL THEN missing_left
            WHEN n_levels > 0 THEN NOT list_contains(right_levels, x::INTEGER)
            ELSE x <= threshold
        END THEN left_child ELSE right_child END
    FROM walk JOIN rules USING (stage, tree, node) JOIN cells USING (row_index, version, feature)
),
totals AS (
    SELECT row_index, version, sum(mean) AS total
    FROM (
        SELECT row_index, version, stage, sum(weight * value) / nullif(sum(weight), 0) AS mean
        FROM walk JOIN leaves USING (stage, tree, node)
        GROUP BY ALL)
    GROUP BY ALL
),
estimates AS (
    SELECT row_index, avg(CASE
        WHEN n_members IS NULL THEN total
        WHEN centre IS NULL THEN 1 / (1 + exp(-greatest(least(total, 12), -12)))  -- log odds
        ELSE centre + total
    END) AS estimate
    FROM totals, facts
    GROUP BY ALL
)
SELECT row_index, greatest(least(estimate, highest), lowest) AS estimate
FROM estimates, facts
ORDER BY row_index ASC;
