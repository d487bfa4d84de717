-- The forests that the database knows: listing, inspecting, storing and loading them.

CREATE MACRO _rf_call(verb, model, tbl, options) AS TABLE
WITH __rf_no_rows AS (SELECT 1 AS __rf_none LIMIT 0),
__rf_input AS NOT MATERIALIZED (
    SELECT *, 1 AS __rf_one FROM query('FROM ' || _rf_source(coalesce(tbl, '__rf_no_rows')))
)
FROM query(_rf_query(verb, model, options));

CREATE MACRO rf_models() AS TABLE FROM _rf_call('models', '', NULL, '{}');

CREATE MACRO rf_drop(model) AS TABLE FROM _rf_call('drop', model, NULL, '{}');

CREATE MACRO rf_summary(model) AS TABLE FROM _rf_call('summary', model, NULL, '{}');

CREATE MACRO rf_predict_class(model, features, unseen := NULL) AS
_rf_predict_class(model, to_json({'unseen': unseen}), epoch_us(now()), _rf_sent(features))
    .predicted_class;

CREATE MACRO rf_nodes(model) AS TABLE
SELECT COLUMNS(lambda __rf_name: _rf_in_nodes(model, __rf_name))
FROM (SELECT unnest(_rf_nodes(model), max_depth := 2));

CREATE MACRO rf_inbag(model) AS TABLE SELECT unnest(_rf_inbag(model), max_depth := 2);

-- A row a tree, to keep in any table. The column "name" lets several forests share one.
CREATE MACRO rf_export(model) AS TABLE
SELECT model AS "name", unnest(_rf_export(model), max_depth := 2);

CREATE MACRO rf_save(model, path) AS TABLE
FROM _rf_call('save', model, NULL, to_json({'path': path}));

-- The source is a local file, which Python reads and checks, or anything that DuckDB can scan.
CREATE MACRO rf_load(model, source, "name" := NULL) AS TABLE
FROM _rf_call('load', model, CASE WHEN NOT _rf_is_file(source) THEN source END,
    to_json({'source': source, 'name': "name"}));
