-- Filled in for each verb that also has a scalar form, which takes one row.
CREATE MACRO rf_$verb(model, features, $parameters) AS
_rf_$verb(model, to_json({$options}), features)$field;
