"""Locate the manual's pages and extract their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
GENERATED_PAGES = [
    ROOT / "docs/reference" / name for name in ("cli.md", "python-api.md", "settings.md")
]
WRITTEN_PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/**/*.md")) if page not in GENERATED_PAGES),
]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def list_examples(page, language=r"\w*"):
    """Return (language, text) for each code block whose language matches the regular expression."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [block for block in blocks if re.fullmatch(language, block[0])]
