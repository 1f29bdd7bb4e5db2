"""A program that saves Parquet, or each sheet of a workbook, as CSV, and prints the sheets' names.

It runs in a process of its own, because a few bytes of either format can make a reader allocate gigabytes.
"""

import csv
import json
import resource
import sys
from pathlib import Path

MEMORY_BYTES, PROCESSOR_S = 2**30, 120


def save_parquet(file: Path) -> list[str]:
    import duckdb

    connection = duckdb.connect(config={"threads": 1, "memory_limit": "500MiB", "temp_directory": ""})
    connection.execute("SET TimeZone = UTC; SET enable_progress_bar = false")
    flat = "SELECT unnest(record, recursive := true, keep_parent_names := true) FROM read_parquet($1) record"
    connection.execute(f"COPY ({flat}) TO $2", [str(file), str(file.with_name("0.csv"))])
    return [""]


def save_sheets(file: Path) -> list[str]:
    from python_calamine import CalamineWorkbook

    with file.open("rb") as opened:
        workbook = CalamineWorkbook.from_filelike(opened)
    for at, sheet in enumerate(map(workbook.get_sheet_by_name, workbook.sheet_names)):
        with file.with_name(f"{at}.csv").open("w", encoding="utf-8", newline="") as text:
            csv.writer(text, lineterminator="\n").writerows(sheet.iter_rows() if sheet.height else ())
    return workbook.sheet_names


if __name__ == "__main__":
    file, mime_type, max_bytes = sys.argv[1:]
    limits = {"CPU": PROCESSOR_S, "FSIZE": int(max_bytes), "CORE": 0}
    # Only Linux can limit memory this way.
    for name, most in (limits | ({"DATA": MEMORY_BYTES} if sys.platform == "linux" else {})).items():
        limit = getattr(resource, f"RLIMIT_{name}")
        resource.setrlimit(limit, (min(most, resource.getrlimit(limit)[1] % 2**63),) * 2)
    print(json.dumps((save_parquet if "parquet" in mime_type else save_sheets)(Path(file))))
