"""Writes the generated pages of the manual."""

from pathlib import Path

from tools.api_reference import api_page
from tools.settings_reference import settings_page

PAGES = {"docs/settings.md": settings_page, "docs/api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parents[1] / name).write_text(page(), "utf-8")
