"""Run a SQL script in DuckDB with the rf_* functions, and print each result."""

import argparse
import sys
from pathlib import Path

import duckdb

from polars_rfvar import register


def main() -> None:
    parser = argparse.ArgumentParser("python -m polars_rfvar", description=__doc__)
    parser.add_argument("script", type=Path, help="a file of SQL statements")
    parser.add_argument("--database", default=":memory:", help="a DuckDB file to open or create")
    args = parser.parse_args()
    try:
        script = args.script.read_text("utf-8-sig")
        with duckdb.connect(args.database) as con:
            register(con)
            for statement in con.extract_statements(script):
                result = con.sql(statement.query)
                if statement.type in (duckdb.StatementType.SELECT, duckdb.StatementType.CALL):
                    result.show()
    except (duckdb.Error, OSError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
