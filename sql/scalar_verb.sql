-- Filled in for each verb that also has a scalar form, which takes one row. It cannot hold a
-- subquery, so the start of its transaction says which forests it sees.
CREATE MACRO rf_$verb(model, features, $parameters) AS
_rf_$verb(model, to_json({$options}), epoch_us(now()), _rf_sent(features))$field;
