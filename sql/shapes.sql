-- How DuckDB runs each shape of job. Names that begin with an underscore are private.
--
-- A job is named by its verb, its forest and its options as JSON. Its token names the moment at
-- which the query began, or what the job learnt. Each macro below gives the struct __rf_packed, one
-- row of the result. As a rule, only the columns that a job reads cross into Python. The functions
-- are volatile so that DuckDB calls them once a row, whatever the outer query does.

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

-- The same for very many features, which DuckDB takes quadratic time to choose. Every column
-- crosses, and the lambda only lets Python see their names.
CREATE MACRO _rf_wide_rows(verb, model, options, source, token) AS TABLE
SELECT * EXCLUDE (__rf_one, __rf_computed),
    _rf_score(verb, model, options, token, _rf_sent(struct_pack(*COLUMNS(*)))) AS __rf_packed
FROM query_table(source)
WHERE COLUMNS(lambda __rf_name:
    [_rf_reads(verb, model, options, __rf_name), __rf_name = '__rf_one'] = [true, true]) = 1;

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
WITH __rf_intake AS MATERIALIZED (SELECT uuid()::VARCHAR),
-- Materialised, so that the call happens even if the outer query uses none of its columns.
__rf_call AS MATERIALIZED (
    SELECT _rf_table(verb, model, options, token, (FROM __rf_intake), first(__rf_row),
        count(_rf_hold(verb, model, options, token, (FROM __rf_intake), __rf_row))) AS __rf_rows
    FROM (
        SELECT _rf_sent(struct_pack(*COLUMNS(lambda __rf_name:
            _rf_reads(verb, model, options, __rf_name)))) AS __rf_row
        FROM query_table(source))
)
SELECT unnest(__rf_rows) AS __rf_packed FROM __rf_call;

-- A mergeable total. Python totals each group as exact integers, so the table streams, and the order
-- of its rows cannot change a result. Keys are compared by the bytes of their typed values, which
-- no setting changes.
CREATE MACRO _rf_totals(verb, model, options, source, token, weights) AS TABLE
WITH __rf_intake AS MATERIALIZED (SELECT uuid()::VARCHAR),
__rf_groups AS NOT MATERIALIZED (
    SELECT __rf_bytes, any_value(__rf_key) AS __rf_key, count(*) AS __rf_count,
        any_value(_rf_add_up(verb, model, options, token, (FROM __rf_intake), __rf_bytes, (
            SELECT max(_rf_weights(weights, _rf_sent(struct_pack(*COLUMNS(lambda __rf_name:
                lower(__rf_name) IN ('__rf_one', lower(weights)))))))
            FROM query_table(source) WHERE weights IS NOT NULL), _rf_sent(__rf_row))) AS __rf_used
    FROM (
        SELECT *, create_sort_key(__rf_key, 'ASC NULLS LAST') AS __rf_bytes FROM (
            SELECT struct_pack(*COLUMNS(lambda __rf_name:
                    _rf_is_key(verb, model, options, __rf_name))) AS __rf_key,
                struct_pack(*COLUMNS(lambda __rf_name:
                    _rf_reads(verb, model, options, __rf_name))) AS __rf_row
            FROM query_table(source)))
    GROUP BY __rf_bytes
), __rf_call AS NOT MATERIALIZED (
    SELECT list(__rf_key) AS __rf_keys, _rf_finish(verb, model, options, token, max(__rf_used),
        list(__rf_bytes), sum(__rf_count)::BIGINT) AS __rf_lists
    FROM __rf_groups
)
SELECT unnest(__rf_key), __rf_packed, __rf_place FROM (
    SELECT __rf_key, unnest(__rf_rows) AS __rf_packed, unnest(range(len(__rf_rows))) AS __rf_place
    FROM (SELECT unnest(__rf_keys) AS __rf_key, unnest(__rf_lists) AS __rf_rows FROM __rf_call));
