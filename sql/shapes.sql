-- How DuckDB runs each shape of job. Names that begin with an underscore are private.
--
-- A job is named by its verb, its forest and its options as JSON. Its token names the moment at
-- which the query began, or what the job learnt. Each macro below gives the struct __rf_packed, one
-- row of the result. Only the columns that a job reads cross into Python, and the functions are
-- volatile so that DuckDB calls them once a row, whatever the outer query does.

-- Booleans cross as numbers of a rare type, which values.py turns back. DuckDB 1.4 garbles those in
-- a struct under arrow_lossless_conversion.
CREATE MACRO _rf_sent(cells) AS replace_type(cells, NULL::BOOLEAN, NULL::DECIMAL(37, 36));

-- Shows a job the rows that it must see first, and gives a token for what it learnt.
CREATE MACRO _rf_learnt(verb, model, options, source) AS TABLE
SELECT _rf_learn(verb, model, options, list(_rf_sent(struct_pack(
    *COLUMNS(lambda __rf_name: _rf_refers(verb, model, options, __rf_name))))))
FROM (SELECT *, 1 AS __rf_one FROM query('FROM ' || source));

-- Row by row.
CREATE MACRO _rf_row_by_row(verb, model, options, source, token) AS TABLE
SELECT * EXCLUDE (__rf_one, __rf_computed), _rf_score(verb, model, options, token, _rf_sent(
    struct_pack(*COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name))))) AS __rf_packed
FROM query_table(source);

-- Row by row, where a row gives any number of rows.
CREATE MACRO _rf_lists(verb, model, options, source, token) AS TABLE
SELECT *, unnest(_rf_list(verb, model, options, token, _rf_sent(
    struct_pack(*COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name)))))) AS __rf_packed
FROM query_table(source);

-- Row by row, but with all the rows at once.
CREATE MACRO _rf_all_rows(verb, model, options, source, token) AS TABLE
SELECT unnest(__rf_row), __rf_packed FROM (
    SELECT unnest(list(struct_pack(*COLUMNS(* EXCLUDE (__rf_one, __rf_computed))))) AS __rf_row,
        unnest(_rf_run(verb, model, options, token, list(_rf_sent(struct_pack(
            *COLUMNS(lambda __rf_name: _rf_reads(verb, model, options, __rf_name))))))) AS __rf_packed
    FROM query_table(source));

-- The whole table. Python holds each chunk, on disk if they are many, and then runs the job. That
-- is inside the caller's own query, which sees temporary tables, CTEs and uncommitted rows.
CREATE MACRO _rf_whole_table(verb, model, options, source, token) AS TABLE
WITH __rf_spool AS MATERIALIZED (SELECT uuid()::VARCHAR),
-- Materialised, so that the call happens even if the outer query uses none of its columns.
__rf_call AS MATERIALIZED (
    SELECT _rf_table(verb, model, options, token, (FROM __rf_spool), first(__rf_row),
        count(_rf_hold(verb, model, options, token, (FROM __rf_spool), __rf_row))) AS __rf_rows
    FROM (
        SELECT _rf_sent(struct_pack(*COLUMNS(lambda __rf_name:
            _rf_reads(verb, model, options, __rf_name)))) AS __rf_row
        FROM query_table(source))
)
SELECT unnest(__rf_rows) AS __rf_packed FROM __rf_call;

-- A mergeable total. Python totals each chunk's groups as exact integers, and DuckDB adds the
-- chunks up. So the table streams, and the order of its rows cannot change a result. Keys
-- are compared by the bytes of their typed values, which no setting changes.
CREATE MACRO _rf_totals(verb, model, options, source, token, weights) AS TABLE
WITH __rf_chunks AS NOT MATERIALIZED (
    SELECT __rf_key, create_sort_key(__rf_key, 'ASC NULLS LAST') AS __rf_bytes,
        _rf_add_up(verb, model, options, token, __rf_bytes, (
        SELECT max(_rf_weights(weights, _rf_sent(struct_pack(*COLUMNS(lambda __rf_name:
            lower(__rf_name) IN ('__rf_one', lower(weights)))))))
        FROM query_table(source) WHERE weights IS NOT NULL), _rf_sent(__rf_row)) AS __rf_totals
    FROM (
        SELECT struct_pack(*COLUMNS(lambda __rf_name:
                _rf_is_key(verb, model, options, __rf_name))) AS __rf_key,
            struct_pack(*COLUMNS(lambda __rf_name:
                _rf_reads(verb, model, options, __rf_name))) AS __rf_row
        FROM query_table(source))
), __rf_groups AS NOT MATERIALIZED (
    SELECT __rf_bytes, any_value(__rf_key) AS __rf_key, slot, sum(total)::BIGINT AS total
    FROM (
        SELECT * EXCLUDE (__rf_totals), unnest(__rf_totals) AS total,
            unnest(range(len(__rf_totals))) AS slot
        FROM __rf_chunks)
    GROUP BY __rf_bytes, slot
)
SELECT unnest(__rf_key), __rf_packed, __rf_place FROM (
    SELECT __rf_key, unnest(__rf_rows) AS __rf_packed, unnest(range(len(__rf_rows))) AS __rf_place
    FROM (
        SELECT any_value(__rf_key) AS __rf_key,
            _rf_finish(verb, model, options, token, list(total ORDER BY slot ASC)) AS __rf_rows
        FROM __rf_groups GROUP BY __rf_bytes));
