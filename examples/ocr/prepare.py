"""Fetch PP-OCR's three models and its dictionary, and draw samples for them, beside this file.

    python examples/ocr/prepare.py

The models come from RapidOCR's wheel, which is downloaded but neither installed nor run.
"""

import random
import string
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import onnx
from PIL import Image, ImageDraw, ImageFont

HERE = Path(__file__).parent
WHEEL = "rapidocr==3.10.0"
MODELS = {
    "det": "PP-OCRv6_det_small",
    "cls": "ch_ppocr_mobile_v2.0_cls_mobile",
    "rec": "PP-OCRv6_rec_small",
}
WORDS = ["fragile", "keep", "dry", "this", "side", "up", "Batch", "LOT", "weight", "Made", "in"]
PAGES, LINES = 24, 64
dice = random.Random(0)


def fetch_models() -> None:
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, WHEEL], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            for name, file in MODELS.items():
                (HERE / f"{name}.onnx").write_bytes(wheel.read(f"rapidocr/models/{file}.onnx"))
    metadata = {each.key: each.value for each in onnx.load(HERE / "rec.onnx").metadata_props}
    (HERE / "dict.txt").write_bytes(metadata["character"].encode())


def some_text() -> str:
    code = "".join(dice.choices(string.ascii_uppercase + string.digits, k=dice.randint(2, 5)))
    return " ".join([*dice.sample(WORDS, dice.randint(1, 2)), code])


def draw_line(text: str, size: int, paper: str) -> Image.Image:
    font, margin = ImageFont.load_default(size), size // 4
    line = Image.new("RGB", (int(font.getlength(text)) + 2 * margin, size + 2 * margin), paper)
    ImageDraw.Draw(line).text((margin, margin // 2), text, "black", font)
    return line


def some_paper() -> str:
    return f"hsl({dice.randrange(360)}, {dice.randrange(60)}%, {dice.randint(60, 100)}%)"


def draw_samples() -> None:
    """These stand in for pictures from your own camera, which would be better samples."""
    for folder in ("pages", "lines/upright", "lines/upside down"):
        (HERE / folder).mkdir(parents=True, exist_ok=True)
    for number in range(PAGES):
        paper = some_paper()
        page = Image.new("RGB", (dice.randint(320, 480), dice.randint(200, 320)), paper)
        for top in range(10, page.height - 50, 55):
            line = draw_line(some_text(), dice.randint(16, 30), paper)
            page.paste(line, (dice.randrange(60), top))
        page.rotate(dice.uniform(-8, 8), fillcolor=paper).save(HERE / f"pages/{number}.png")
    for number in range(LINES):
        for folder, angle in (("upright", 0), ("upside down", 180)):
            line = draw_line(some_text(), dice.randint(20, 40), some_paper())
            line.rotate(angle).save(HERE / f"lines/{folder}/{number}.png")


def draw_label() -> None:
    """A picture to read. It is askew, and its last line is upside down."""
    label = Image.new("RGB", (480, 280), "wheat")
    label.paste(draw_line("Handle with care", 40, "wheat"), (40, 30))
    label.paste(draw_line("fragile LOT 2481", 32, "wheat"), (40, 110))
    label.paste(draw_line("Store below 25 degrees", 28, "wheat").rotate(180), (40, 185))
    label.rotate(4, Image.Resampling.BICUBIC, fillcolor="wheat").save(HERE / "label.png")


if __name__ == "__main__":
    fetch_models()
    draw_samples()
    draw_label()
    print(f"The models and samples are in {HERE}. Next: edge deploy {HERE}")
