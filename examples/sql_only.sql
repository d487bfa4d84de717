-- The whole job in SQL. Run it with:  python -m polars_rfvar examples/sql_only.sql

-- Made-up sales: the price follows the area and the district, with noise.
CREATE TABLE homes AS
SELECT id, district, area, rooms,
    round(area * (3000 + 900 * list_position(['north', 'river', 'centre'], district))
        * (0.85 + hash(id, 'noise') % 300 / 1000)) AS price
FROM (
    SELECT range AS id, ['north', 'river', 'centre'][1 + range % 3] AS district,
        30 + hash(range, 'area') % 120 AS area, 1 + hash(range, 'rooms') % 5 AS rooms
    FROM range(2400));
CREATE VIEW sales AS SELECT * EXCLUDE (id) FROM homes WHERE id < 2000;
CREATE VIEW listings AS SELECT * RENAME (price AS asking) FROM homes WHERE id >= 2000;

CALL rf_fit('price', 'sales', 'price', seed := 1);

SELECT n_rows, r_squared, rmse FROM rf_summary('price');

FROM rf_importance_ci('price', 'sales', n_resamples := 30) ORDER BY estimate DESC;

-- Bargains: the asking price is below the whole interval.
SELECT id, district, area, asking, round(estimate) AS estimate, round(conf_low) AS conf_low
FROM rf_predict_se('price', 'listings')
WHERE conf_low > asking
ORDER BY conf_low - asking DESC
LIMIT 5;

FROM rf_average('price', 'listings', 'district');

-- A forest is just rows. Keep it in a table, and load it again under any name.
CREATE TABLE models AS FROM rf_export('price');
CALL rf_load('restored', 'models', name := 'price');

SELECT id, rf_predict_interval('restored', l) AS likely_price FROM listings l ORDER BY id LIMIT 3;
