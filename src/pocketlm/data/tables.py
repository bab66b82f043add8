"""Records from Parquet and Arrow files, and from Hugging Face data sets, which are kept as Arrow files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import PocketError
from ..extras import required

SUFFIXES, DATA_SET = (".parquet", ".arrow"), "hf:"
_ROWS = 1024


def table_rows(path: Path, wanted: Callable[[dict[str, None]], list[str]]) -> Iterator[dict[str, Any]]:
    """`wanted` chooses among the columns. If it takes none, one row of nothing shows what they are."""
    arrow = required("pyarrow")
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".parquet":
                table = required("pyarrow.parquet", "pyarrow").ParquetFile(file, buffer_size=2**20)
                names = dict.fromkeys(table.schema_arrow.names)
                batches = table.iter_batches(_ROWS, columns=wanted(names), use_threads=False)
            else:
                batches = arrow.ipc.open_stream(file)
                names = dict.fromkeys(batches.schema.names)
            if not wanted(names):
                yield names
            for batch in batches:
                yield from batch.select(wanted(names)).to_pylist()
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise PocketError(f"cannot read {path} ({reason}): check the path, or save it again") from None


def data_set_files(source: str) -> list[Path]:
    """hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT. It is downloaded once, into the library's cache."""
    name, *rest = source.removeprefix(DATA_SET).split(":", 2)
    library = required("datasets")
    try:
        found = library.load_dataset(name, *rest[:-1], split=rest[-1] if rest else "train")
    except Exception as error:  # its own errors, and those of the libraries under it
        reason = str(error).strip().partition("\n")[0][:200]
        raise PocketError(
            f"cannot load {source} ({reason}): check the name, the split and the network"
        ) from None
    if rest and not rest[-1].replace(".", "_").isidentifier():
        raise PocketError(f"{source} names part of a split: give a whole one, and set text_limit")
    return [Path(entry["filename"]) for entry in found.cache_files]
