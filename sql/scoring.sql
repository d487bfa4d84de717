-- Row-wise verbs. Each has a table form, which adds columns, and a scalar form, which takes a row.
-- Functions that begin with an underscore are private.

-- Adds the struct __rf to each row. Only the columns that the forest reads cross into Python, and
-- the function is volatile so that DuckDB calls it once a row, whatever the outer query does.
-- __rf_one is there so that COLUMNS always has a match.
CREATE MACRO _rf_add_columns(verb, model, tbl, options, ready := true) AS TABLE
WITH __rf_input AS NOT MATERIALIZED (
    SELECT *, 1 AS __rf_one FROM query_table(_rf_source(tbl))
), __rf_scored AS NOT MATERIALIZED (
    SELECT * EXCLUDE (__rf_one), _rf_score(verb, model, options, ready,
        struct_pack(*COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name)))) AS __rf
    FROM __rf_input
), __rf_out_of_bag AS NOT MATERIALIZED (
    SELECT unnest(__rf_row), __rf FROM (
        SELECT unnest(list(struct_pack(*COLUMNS(* EXCLUDE (__rf_one))))) AS __rf_row,
            unnest(_rf_score_out_of_bag(verb, model, options, list(struct_pack(
                *COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name)))))) AS __rf
        FROM __rf_input)
)
-- The names of the new columns depend on the forest, so they are spelled out when the query binds.
FROM query(_rf_projection(verb, model, options));

CREATE MACRO rf_predict(model, tbl, oob := NULL, "aggregate" := NULL, label := NULL,
    "time" := NULL, times := NULL, prefix := NULL, unseen := NULL, n_jobs := NULL) AS TABLE
FROM _rf_add_columns('predict', model, tbl, to_json({'oob': oob, 'aggregate': "aggregate",
    'label': label, 'time': "time", 'times': times, 'prefix': prefix, 'unseen': unseen,
    'n_jobs': n_jobs}));

CREATE MACRO rf_predict_se(model, tbl, method := NULL, conf_level := NULL, oob := NULL,
    calibrate := NULL, "aggregate" := NULL, label := NULL, "time" := NULL, times := NULL,
    prefix := NULL, unseen := NULL, n_jobs := NULL) AS TABLE
FROM _rf_add_columns('predict_se', model, tbl, to_json({'method': method, 'conf_level': conf_level,
    'oob': oob, 'calibrate': calibrate, 'aggregate': "aggregate", 'label': label, 'time': "time",
    'times': times, 'prefix': prefix, 'unseen': unseen, 'n_jobs': n_jobs}));

CREATE MACRO rf_predict_interval(model, tbl, conf_level := NULL, oob := NULL, prefix := NULL,
    unseen := NULL, n_jobs := NULL) AS TABLE
FROM _rf_add_columns('predict_interval', model, tbl, to_json({'conf_level': conf_level, 'oob': oob,
    'prefix': prefix, 'unseen': unseen, 'n_jobs': n_jobs}));

CREATE MACRO rf_predict_quantiles(model, tbl, train, quantiles, prefix := NULL, unseen := NULL,
    n_jobs := NULL) AS TABLE
FROM _rf_add_columns('predict_quantiles', model, tbl,
    to_json({'quantiles': quantiles, 'prefix': prefix, 'unseen': unseen, 'n_jobs': n_jobs}),
    ready := (SELECT __rf_done IS NOT NULL FROM _rf_call('index', model, train, '{}')));

CREATE MACRO rf_predict(model, features, "aggregate" := NULL, label := NULL, "time" := NULL,
    unseen := NULL) AS
_rf_predict(model, to_json({'aggregate': "aggregate", 'label': label, 'time': "time",
    'unseen': unseen}), features).estimate;

CREATE MACRO rf_predict_class(model, features, unseen := NULL) AS
_rf_predict_class(model, to_json({'unseen': unseen}), features).predicted_class;

CREATE MACRO rf_predict_se(model, features, method := NULL, conf_level := NULL,
    "aggregate" := NULL, label := NULL, "time" := NULL, unseen := NULL) AS
_rf_predict_se(model, to_json({'method': method, 'conf_level': conf_level,
    'aggregate': "aggregate", 'label': label, 'time': "time", 'unseen': unseen}), features);

CREATE MACRO rf_predict_interval(model, features, conf_level := NULL, unseen := NULL) AS
_rf_predict_interval(model, to_json({'conf_level': conf_level, 'unseen': unseen}), features);
