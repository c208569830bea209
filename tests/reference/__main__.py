from tests.reference import PAGES

for path, render in PAGES.items():
    path.write_text(render(), "utf-8")
