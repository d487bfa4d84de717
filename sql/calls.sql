-- Verbs that need a whole table at once. Its rows travel as one list inside the caller's own
-- query, which therefore sees temporary tables, CTEs and uncommitted rows.

CREATE MACRO _rf_call(verb, model, tbl, options) AS TABLE
WITH __rf_no_rows AS (SELECT 1 AS __rf_none LIMIT 0),
-- Materialised, so that the call happens even if the outer query uses none of its columns.
__rf_call AS MATERIALIZED (
    SELECT _rf_run(verb, model, options, list(struct_pack(
        *COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name))))) AS __rf_done
    FROM (SELECT *, 1 AS __rf_one FROM query_table(_rf_source(tbl)))
)
FROM __rf_call;

CREATE MACRO _rf_rows(verb, model, tbl, options) AS TABLE
SELECT unnest(from_json(__rf_done, _rf_structure(verb, model, options)), max_depth := 2)
FROM _rf_call(verb, model, tbl, options);

CREATE MACRO rf_fit(model, tbl, target, features := NULL, task := NULL, event := NULL,
    weights := NULL, cluster := NULL, n_estimators := NULL, max_features := NULL,
    min_samples_leaf := NULL, min_samples_split := NULL, max_depth := NULL, criterion := NULL,
    splitter := NULL, n_splits := NULL, sampling := NULL, max_samples := NULL, group_size := NULL,
    honest := NULL, bias_correction := NULL, seed := NULL, n_jobs := NULL, progress := NULL) AS TABLE
FROM _rf_rows('fit', model, tbl, to_json({'target': target, 'features': features, 'task': task,
    'event': event, 'weights': weights, 'cluster': cluster, 'n_estimators': n_estimators,
    'max_features': max_features, 'min_samples_leaf': min_samples_leaf,
    'min_samples_split': min_samples_split, 'max_depth': max_depth, 'criterion': criterion,
    'splitter': splitter, 'n_splits': n_splits, 'sampling': sampling, 'max_samples': max_samples,
    'group_size': group_size, 'honest': honest, 'bias_correction': bias_correction, 'seed': seed,
    'n_jobs': n_jobs, 'progress': progress}));

CREATE MACRO rf_importance(model, tbl, kind := NULL, "groups" := NULL, scale := NULL,
    "normalize" := NULL, oob := NULL, n_jobs := NULL, progress := NULL) AS TABLE
FROM _rf_rows('importance', model, tbl, to_json({'kind': kind, 'groups': "groups", 'scale': scale,
    'normalize': "normalize", 'oob': oob, 'n_jobs': n_jobs, 'progress': progress}));

CREATE MACRO rf_importance_ci(model, tbl, method := NULL, n_resamples := NULL, kind := NULL,
    "groups" := NULL, conf_level := NULL, "interval" := NULL, subsample_size := NULL, scale := NULL,
    "normalize" := NULL, replicates := NULL, seed := NULL, n_jobs := NULL, progress := NULL) AS TABLE
FROM _rf_rows('importance_ci', model, tbl, to_json({'method': method, 'n_resamples': n_resamples,
    'kind': kind, 'groups': "groups", 'conf_level': conf_level, 'interval': "interval",
    'subsample_size': subsample_size, 'scale': scale, 'normalize': "normalize",
    'replicates': replicates, 'seed': seed, 'n_jobs': n_jobs, 'progress': progress}));

CREATE MACRO rf_evaluate(model, tbl, n_jobs := NULL) AS TABLE
FROM _rf_rows('evaluate', model, tbl, to_json({'n_jobs': n_jobs}));
