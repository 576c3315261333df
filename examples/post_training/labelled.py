"""Reads texts and their labels from CSV, TSV, JSON Lines or a JSON array."""

from __future__ import annotations

import collections
import csv
import io
import json
import re
import reprlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import clevercsv

Rows = Iterator[tuple[str, object, object]]  # where, text, label
# Colour codes, control characters other than spaces, invisible marks, and halves of an emoji that was cut.
DEBRIS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ufeff\ud800-\udfff]")
TYPED = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212_", "''\"\"---- "
)  # undoes autocorrection
RULE = re.compile(r"[\s|:+]*-{3}[-\s|:+]*")  # under the header of a table from Markdown or SQL
# A legacy code page must be named: a guess from a few accents is often wrong, and would go unnoticed.
UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


class Example(NamedTuple):
    text: str
    label: str


class BadFile(ValueError):
    """Says what is wrong, where, and what to do."""


def tidy(value: str) -> str:
    return " ".join(unicodedata.normalize("NFC", DEBRIS.sub("", value)).split())


def key(name: str) -> str:
    """What all spellings of a column's name or of a label have in common."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold().translate(TYPED).removesuffix(".")


def find_columns(names: list[str], wanted: tuple[str, str], where: str) -> list[int] | None:
    keys = [key(name) for name in names]
    if not all(key(name) in keys for name in wanted):
        return None
    for name in wanted:
        if keys.count(key(name)) > 1:
            raise BadFile(f"{where} names {name!r} twice. Rename one.")
    return [keys.index(key(name)) for name in wanted]


def lacking(wanted: tuple[str, str]) -> str:
    return f"both {wanted[0]!r} and {wanted[1]!r}. Name yours with --text-column and --label-column."


def json_rows(content: str, wanted: tuple[str, str]) -> Rows:
    # Numbers stay as they were written: the codes 250.0 and 250.00 are two labels.
    decoder, at, line = json.JSONDecoder(parse_float=str, parse_int=str), 0, 1
    start, previous = re.compile(r"[^\s\ufeff]"), 0
    while found := start.search(content, at):
        line, previous = line + content.count("\n", previous, found.start()), found.start()
        try:
            value, at = decoder.raw_decode(content, found.start())
        except json.JSONDecodeError as error:
            raise BadFile(f"line {error.lineno} is not valid JSON: {error.msg}.") from None
        for number, record in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"record {number} from line {line}" if isinstance(value, list) else f"line {line}"
            if not isinstance(record, dict) or not (columns := find_columns(list(record), wanted, where)):
                raise BadFile(f"{where} is not an object with {lacking(wanted)}")
            text, label = (list(record.values())[column] for column in columns)
            yield where, text, json.dumps(label) if isinstance(label, bool) else label


def find_header(lines: list[str], wanted: tuple[str, str]) -> tuple[int, str, list[str], list[int]]:
    """The first line that names both columns: its number, delimiter and names, and the columns' places."""
    for number, line in enumerate(lines[:50], 1):
        dialect = clevercsv.Detector().detect(DEBRIS.sub("", line[:10_000]), delimiters=list(",;\t|"))
        if dialect and dialect.delimiter:
            names = next(csv.reader([line], delimiter=dialect.delimiter, skipinitialspace=True))
            if columns := find_columns(names, wanted, f"line {number}"):
                return number, dialect.delimiter, names, columns
    first = next(filter(None, map(tidy, lines)), "")
    raise BadFile(
        f"no header line has {lacking(wanted)} Quote any name that holds , ; or |. It begins {first[:80]!r}."
    )


def csv_rows(content: str, wanted: tuple[str, str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(content)]
    above, delimiter, names, columns = find_header(lines, wanted)
    above += above < len(lines) and bool(RULE.fullmatch(lines[above]))
    header = [key(name) for name in names]
    width = max(index for index, name in enumerate(header, 1) if name)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadFile(f'{where} has a stray quote ({error}). Inside quotes, write " as "".') from None
        if not any(map(tidy, cells)) or [key(cell) for cell in cells] == header:
            continue
        if any(map(tidy, cells[width:])):
            raise BadFile(f"{where} has more cells than the header. Quote a text that holds {delimiter!r}.")
        text, label = (cells[column] if column < len(cells) else None for column in columns)
        yield where, text, label


def read_text(path: Path, encoding: str | None = None, *, remedy: str) -> str:
    try:
        data = path.read_bytes()
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
            raise BadFile("it is a workbook, an archive or Parquet, and not text. Export or unpack it first.")
        if encoding is None:
            match = charset_normalizer.from_bytes(data, cp_isolation=UNICODE, threshold=1.0).best()
            if match is None:
                raise BadFile(f"it is not Unicode text. {remedy}")
            encoding = match.encoding
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except OSError as error:
        raise BadFile(f"{error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise BadFile(f"{error}. {remedy}") from None


def load(
    path: Path, text_column: str = "text", label_column: str = "label", encoding: str | None = None
) -> list[Example]:
    """Labels with the same `key` are one label, in its commonest spelling."""
    remedy = "Save it in UTF-8, or name its encoding, as in --encoding cp1252."
    content, examples = read_text(path, encoding, remedy=remedy), []
    if not content.strip():
        raise BadFile("it is empty.")
    content = re.sub(r"\A```\w*$|^```\s*\Z", "", content, flags=re.MULTILINE)  # pasted from Markdown
    uncommented = re.sub(r"(?m)^(#|//).*", "", content)
    rows = json_rows if re.match(r"\s*(\[\s*)?\{", uncommented) else csv_rows
    spellings = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for where, *cells in rows(uncommented if rows is json_rows else content, (text_column, label_column)):
        for name, cell in zip((text_column, label_column), cells):
            if cell is not None and not isinstance(cell, str):
                found = reprlib.repr(cell)
                raise BadFile(f"{where} has {found} as its {name}, where one string or number is needed.")
            if not tidy(cell or ""):
                raise BadFile(f"{where} has no {name}. Fill it in, or remove the row.")
        text, label = (tidy(str(cell)) for cell in cells)
        spellings[key(label)][label] += 1
        examples.append(Example(text, label))
    if len(spellings) < 2:
        raise BadFile(f"at least two different labels are needed, and it has {len(spellings)}.")
    usual = {label: counts.most_common(1)[0][0] for label, counts in spellings.items()}
    return [Example(text, usual[key(label)]) for text, label in examples]
