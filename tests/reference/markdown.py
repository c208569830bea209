"""The few pieces of Markdown that the generated pages share."""

import re
import textwrap


def page(title, source, *parts):
    origin = f"<!-- Do not edit this page. `python -m tests.reference` writes it from {source}. -->"
    return "\n\n".join([f"# {title}", origin, *filter(None, parts)]) + "\n"


def table(headers, rows):
    def line(cells):
        return (
            "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
        )

    rows = list(rows)
    return "\n".join([line(headers), "|---" * len(headers) + "|", *map(line, rows)]) if rows else ""


def paragraph(text):
    """Wrap the text, but never inside a span of code."""
    whole = re.sub(r"`.*?`", lambda span: span[0].replace(" ", "\0"), " ".join(text.split()))
    lines = textwrap.fill(whole, 118, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def bullet(text):
    return "- " + paragraph(text).replace("\n", "\n  ")


def code_list(names):
    return ", ".join(f"`{name}`" for name in names)
