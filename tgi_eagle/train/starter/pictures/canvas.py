"""A page that text flows down, for drawing documents and screenshots."""

from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

ACCENTS = ("#1f5fa8", "#b3372f", "#2c7a4b", "#6b3fa0", "#c26a12", "#13747d", "#3b4654")
SANS, BOLD, SERIF, MONO = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono"


@cache
def font(face: str, size: int) -> ImageFont.FreeTypeFont:
    # Matplotlib bundles DejaVu, so no system font is needed.
    path = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / f"{face}.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


class Canvas:
    def __init__(self, width: int, height: int, paper: str = "white", ink: str = "#1c1c1c") -> None:
        self.image = Image.new("RGB", (width, height), paper)
        self.draw = ImageDraw.Draw(self.image)
        self.ink = ink
        self.left, self.right = 24, width - 24
        self.y = 24

    def write(
        self, text: str, face: str, size: int, *, colour: str | None = None, centred: bool = False
    ) -> None:
        """Write a paragraph, wrapped between the margins, and move below it."""
        typeface = font(face, size)
        lines: list[str] = []
        for word in text.split(" "):
            if lines and typeface.getlength(f"{lines[-1]} {word}") <= self.right - self.left:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
        x, anchor = ((self.left + self.right) // 2, "ma") if centred else (self.left, "la")
        for line in lines:
            self.draw.text((x, self.y), line, colour or self.ink, typeface, anchor)
            self.y += round(size * 1.4)

    def write_row(self, cells: list[str], face: str, size: int) -> None:
        """Write a wide left-aligned first cell followed by right-aligned ones."""
        typeface = font(face, size)
        self.draw.text((self.left, self.y), cells[0], self.ink, typeface)
        column_width = (self.right - self.left) / (len(cells) + 0.3)
        for from_right, cell in enumerate(reversed(cells[1:])):
            x = self.right - from_right * column_width
            self.draw.text((x, self.y), cell, self.ink, typeface, "ra")
        self.y += round(size * 1.5)

    def rule(self) -> None:
        self.draw.line((self.left, self.y + 2, self.right, self.y + 2), "#a8a8a8")
        self.y += 12

    def banner(self, text: str, colour: str, size: int) -> None:
        """Write a white heading on a band as wide as the page."""
        bottom = self.y + round(size * 2.4)
        self.draw.rectangle((0, self.y, self.image.width, bottom), colour)
        self.draw.text((self.left, (self.y + bottom) // 2), text, "white", font(BOLD, size), "lm")
        self.y = bottom + 16

    def button(self, label: str, colour: str) -> None:
        right = self.left + font(BOLD, 14).getlength(label) + 32
        self.draw.rounded_rectangle((self.left, self.y, right, self.y + 32), 6, colour)
        self.draw.text((self.left + 16, self.y + 16), label, "white", font(BOLD, 14), "lm")
        self.y += 44
