"""SQuAD's own files keep an article in a row, with many questions in each of its paragraphs."""

from collections.abc import Iterable, Iterator
from typing import Any

from hftrain.readers.json_rows import Bookmark
from hftrain.records import Row, RowError


def one_question_a_row(rows: Iterable[Row | RowError], bookmark: Bookmark) -> Iterator[Row | RowError]:
    """Each question becomes a row, with the other columns of its paragraph and its article."""
    for row in rows:
        if isinstance(row, RowError) or "paragraphs" not in row[1] or not _has_questions(row[1]["paragraphs"]):
            yield row
            continue
        bookmark.file = None  # A position in the file no longer tells which row is next.
        place, article = row[0], dict(row[1])
        for number, paragraph in enumerate(map(dict, article.pop("paragraphs")), 1):
            for count, question in enumerate(paragraph.pop("qas"), 1):
                yield (
                    f"{place}, paragraph {number}, question {count}",
                    _joined(_joined(question, paragraph, "paragraph"), article, "article"),
                )


def _has_questions(paragraphs: Any) -> bool:
    def are_objects(items: Any) -> bool:
        return isinstance(items, list) and all(isinstance(item, dict) for item in items)

    return bool(paragraphs) and are_objects(paragraphs) and all(are_objects(item.get("qas")) for item in paragraphs)


def _joined(inner: dict[str, Any], outer: dict[str, Any], name: str) -> dict[str, Any]:
    return {f"{name}_{key}" if key in inner else key: value for key, value in outer.items()} | inner
