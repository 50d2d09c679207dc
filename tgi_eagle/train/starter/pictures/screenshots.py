"""Draw application windows: web pages, forms, settings, chats, terminals and editors."""

from random import Random

from PIL import Image

from tgi_eagle.train.starter.pictures.canvas import ACCENTS, BOLD, MONO, SANS, Canvas, font
from tgi_eagle.train.starter.templates import Table


def draw_screenshot(spec: Table, rng: Random) -> Image.Image:
    return LAYOUTS[spec["layout"]](spec["title"], spec["lines"], rng).image


def _window(title: str, height: int, *, dark: bool = False) -> Canvas:
    window = Canvas(512, height, "#1d2027", "#e4e6ea") if dark else Canvas(512, height)
    window.draw.rectangle((0, 0, 512, 30), "#383d48" if dark else "#dfe1e5")
    for index, colour in enumerate(("#ec6a5e", "#f4bf4f", "#61c554")):
        window.draw.ellipse((10 + 20 * index, 9, 22 + 20 * index, 21), colour)
    window.draw.text((256, 15), title, window.ink, font(SANS, 14), "mm")
    window.y = 46
    return window


def _web_page(title: str, lines: list[str], rng: Random) -> Canvas:
    menu, headline, *paragraphs, action = lines
    accent = rng.choice(ACCENTS)
    window = _window(title, 360)
    window.y = 31
    window.banner(menu.replace("|", "     "), accent, 15)
    window.write(headline, BOLD, 26)
    for paragraph in paragraphs:
        window.y += 10
        window.write(paragraph, SANS, 16)
    window.y += 20
    window.button(action, accent)
    return window


def _form(title: str, lines: list[str], rng: Random) -> Canvas:
    *fields, action = lines
    window = _window(title, 110 + 62 * len(fields))
    for field in fields:
        label, value = field.split("|")
        window.write(label, BOLD, 14)
        box = (window.left, window.y, window.right, window.y + 30)
        window.draw.rounded_rectangle(box, 4, outline="#8d939c")
        window.draw.text((window.left + 8, window.y + 6), value, window.ink, font(SANS, 15))
        window.y += 42
    window.button(action, rng.choice(ACCENTS))
    return window


def _settings(title: str, options: list[str], rng: Random) -> Canvas:
    window = _window(title, 70 + 42 * len(options), dark=rng.random() < 0.4)
    for option in options:
        enabled = rng.random() < 0.6
        left, top = window.right - 44, window.y
        track = "#2f9e55" if enabled else "#9aa0a8"
        window.draw.rounded_rectangle((left, top, left + 44, top + 22), 11, track)
        knob = left + (24 if enabled else 2)
        window.draw.ellipse((knob, top + 2, knob + 18, top + 20), "white")
        window.write(option, SANS, 17)
        window.y += 6
        window.rule()
    return window


def _chat(title: str, messages: list[str], rng: Random) -> Canvas:
    window = _window(title, 70 + 50 * len(messages))
    accent = rng.choice(ACCENTS)
    typeface = font(SANS, 16)
    for index, message in enumerate(messages):
        width = typeface.getlength(message) + 28
        sent = index % 2 == 1
        left = window.right - width if sent else window.left
        bubble = (left, window.y, left + width, window.y + 38)
        window.draw.rounded_rectangle(bubble, 16, accent if sent else "#e8e9ec")
        window.draw.text((left + 14, window.y + 9), message, "white" if sent else "black", typeface)
        window.y += 50
    return window


def _terminal(title: str, lines: list[str], _rng: Random) -> Canvas:
    window = _window(title, 280, dark=True)
    for line in lines:
        window.write(line, MONO, 15, colour="#7ddc86" if line.startswith("$") else None)
    return window


def _editor(title: str, lines: list[str], rng: Random) -> Canvas:
    window = _window(title, 280, dark=rng.random() < 0.5)
    window.left = 48
    for number, line in enumerate(lines, start=1):
        window.draw.text((32, window.y), str(number), "#8d939c", font(MONO, 15), "ra")
        window.write(line, MONO, 15)
    return window


LAYOUTS = {
    "web": _web_page,
    "form": _form,
    "settings": _settings,
    "chat": _chat,
    "terminal": _terminal,
    "editor": _editor,
}
