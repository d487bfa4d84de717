"""SQL macros, and queries that read a saved forest with DuckDB alone."""
