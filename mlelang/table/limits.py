"""The sizes past which input is refused. docs/data.md states them."""

TEXT_FILE_BYTES = 1 << 20
STREAM_BYTES = 1 << 31
LINE_CHARACTERS = 1 << 20
COLUMNS = 20_000
HEADER_ROWS = 500
WORKBOOK_BYTES = 1 << 30
SHEET_CELLS = 20_000_000
PARQUET_ROWS = 200_000_000
