-- Filled in for each verb from its declaration. An option that is left NULL takes its default.
CREATE MACRO rf_$verb(model, tbl, $parameters) AS TABLE
FROM _rf_verb('$verb', model, tbl, to_json({$options}), computed := $computed, cells := $cells);
