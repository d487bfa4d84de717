-- Filled in for each verb from its declaration. An option that is left NULL takes its default.
--
-- The shape and the columns depend on the forest and the options, so Python spells out the last
-- step when the query binds. __rf_one is there so that COLUMNS always has a match.
CREATE MACRO rf_$verb(model, tbl, $parameters) AS TABLE
WITH __rf_cells AS NOT MATERIALIZED (SELECT unnest([$cells], max_depth := 2) AS __rf_cells),
__rf_input AS NOT MATERIALIZED (
    SELECT *, 1 AS __rf_one, $computed AS __rf_computed FROM query('FROM ' || _rf_source(tbl))
)
FROM query(_rf_query('$verb', model, to_json({$options})));
