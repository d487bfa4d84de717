-- The forests that the database knows: listing, inspecting, storing and loading them.

CREATE MACRO rf_models() AS TABLE FROM _rf_rows('models', '', NULL, '{}');

CREATE MACRO rf_summary(model) AS TABLE FROM _rf_rows('summary', model, NULL, '{}');

CREATE MACRO rf_nodes(model) AS TABLE SELECT unnest(_rf_nodes(model), max_depth := 2);

CREATE MACRO rf_inbag(model) AS TABLE SELECT unnest(_rf_inbag(model), max_depth := 2);

-- A row a tree, to keep in any table. The column "name" lets several forests share one.
CREATE MACRO rf_export(model) AS TABLE
SELECT model AS "name", unnest(_rf_export(model), max_depth := 2);

CREATE MACRO rf_save(model, path) AS TABLE
FROM _rf_rows('save', model, NULL, to_json({'path': path}));

-- The source is a local file, which Python reads and checks, or anything that DuckDB can scan.
CREATE MACRO rf_load(model, source, "name" := NULL) AS TABLE
FROM _rf_rows('load', model, CASE WHEN NOT _rf_is_file(source) THEN source END,
    to_json({'source': source, 'name': "name"}));
