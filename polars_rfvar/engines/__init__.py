"""Adapters that convert and delegate: Polars, DuckDB and Spark."""
