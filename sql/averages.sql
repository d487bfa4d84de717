-- Python totals each chunk's groups for every tree, as exact integers, and DuckDB adds the chunks
-- up. So the table streams, and the order of its rows cannot change a result.

CREATE MACRO _rf_average(model, tbl, weights, options) AS TABLE
WITH __rf_input AS NOT MATERIALIZED (
    SELECT *, 1 AS __rf_one FROM query_table(_rf_source(tbl))
), __rf_chunks AS NOT MATERIALIZED (
    SELECT __rf_key, _rf_add_up(model, options, __rf_key::VARCHAR, (
        SELECT max(_rf_weights(options, struct_pack(*COLUMNS(lambda __rf_name:
            lower(__rf_name) IN ('__rf_one', lower(weights))))))
        FROM __rf_input WHERE weights IS NOT NULL), __rf_row) AS __rf_totals
    FROM (
        SELECT struct_pack(*COLUMNS(lambda __rf_name: _rf_is_key(options, __rf_name))) AS __rf_key,
            struct_pack(*COLUMNS(lambda __rf_name:
                _rf_reads('average', model, options, __rf_name))) AS __rf_row
        FROM __rf_input)
), __rf_groups AS NOT MATERIALIZED (
    SELECT __rf_key, slot, sum(total)::BIGINT AS total
    FROM (
        SELECT __rf_key, unnest(__rf_totals) AS total, unnest(range(len(__rf_totals))) AS slot
        FROM __rf_chunks)
    GROUP BY ALL
), __rf_scored AS NOT MATERIALIZED (
    SELECT unnest(__rf_key), __rf FROM (
        SELECT __rf_key, _rf_finish(model, options, list(total ORDER BY slot)) AS __rf
        FROM __rf_groups GROUP BY __rf_key)
)
FROM query(_rf_projection('average', model, options));

CREATE MACRO rf_average(model, tbl, "by" := NULL, weights := NULL, method := NULL,
    conf_level := NULL, calibrate := NULL, "aggregate" := NULL, label := NULL, "time" := NULL,
    times := NULL, unseen := NULL, n_jobs := NULL) AS TABLE
FROM _rf_average(model, tbl, weights, to_json({'by': "by", 'weights': weights, 'method': method,
    'conf_level': conf_level, 'calibrate': calibrate, 'aggregate': "aggregate", 'label': label,
    'time': "time", 'times': times, 'unseen': unseen, 'n_jobs': n_jobs}));
