"""Draw letters, bills, tables, slides, signs, forms and cards."""

from random import Random

from PIL import Image

from tgi_eagle.train.starter.pictures.canvas import ACCENTS, BOLD, MONO, SANS, SERIF, Canvas, font
from tgi_eagle.train.starter.templates import Table

PAPERS = ("white", "#fbf8ef", "#f4f6f8")


def draw_document(spec: Table, rng: Random) -> Image.Image:
    return LAYOUTS[spec["layout"]](spec["title"], spec["lines"], rng).image


def _letter(title: str, paragraphs: list[str], rng: Random) -> Canvas:
    page = Canvas(400, 512, rng.choice(PAPERS))
    page.write(title, BOLD, 19, colour=rng.choice(ACCENTS))
    page.rule()
    face = rng.choice((SANS, SERIF))
    for paragraph in paragraphs:
        page.y += 12
        page.write(paragraph, face, 15)
    return page


def _date(rng: Random) -> str:
    return f"{rng.randint(2017, 2024)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _write_charges(page: Canvas, items: list[str], face: str) -> None:
    page.rule()
    subtotal = 0.0
    for item in items:
        name, price = item.split("|")
        subtotal += float(price)
        page.write_row([name, f"${float(price):.2f}"], face, 15)
    page.rule()
    tax = round(subtotal * 0.08, 2)
    page.write_row(["Subtotal", f"${subtotal:.2f}"], face, 15)
    page.write_row(["Tax (8%)", f"${tax:.2f}"], face, 15)
    page.write_row(["Total", f"${subtotal + tax:.2f}"], BOLD, 17)
    page.y += 20


def _invoice(title: str, lines: list[str], rng: Random) -> Canvas:
    customer, *items, closing = lines
    page = Canvas(420, 512, rng.choice(PAPERS))
    page.banner(f"INVOICE {rng.randint(1000, 9999)}", rng.choice(ACCENTS), 24)
    page.write(title, BOLD, 17)
    page.write(f"Date: {_date(rng)}", SANS, 15)
    page.write(f"Bill to: {customer}", SANS, 15)
    page.y += 20
    page.write_row(["Description", "Amount"], BOLD, 15)
    _write_charges(page, items, SANS)
    page.write(closing, SANS, 14)
    return page


def _receipt(title: str, lines: list[str], rng: Random) -> Canvas:
    address, *items, closing = lines
    page = Canvas(320, 400, rng.choice(PAPERS))
    page.write(title, BOLD, 19, centred=True)
    page.write(address, MONO, 14, centred=True)
    page.write(_date(rng), MONO, 14, centred=True)
    _write_charges(page, items, MONO)
    page.write(closing, MONO, 14, centred=True)
    return page


def _table(title: str, rows: list[str], rng: Random) -> Canvas:
    page = Canvas(512, 100 + 36 * len(rows), rng.choice(PAPERS))
    page.write(title, BOLD, 20, colour=rng.choice(ACCENTS))
    page.y += 16
    for index, row in enumerate(rows):
        page.write_row(row.split("|"), SANS if index else BOLD, 16)
        page.rule()
    return page


def _slide(title: str, points: list[str], rng: Random) -> Canvas:
    page = Canvas(512, 320, rng.choice(PAPERS))
    page.y = rng.choice((0, 20))
    page.banner(title, rng.choice(ACCENTS), 24)
    for point in points:
        page.y += 14
        page.write(f"• {point}", SANS, 19)
    return page


def _sign(title: str, lines: list[str], rng: Random) -> Canvas:
    page = Canvas(480, 340, rng.choice(ACCENTS), ink="white")
    page.draw.rounded_rectangle((10, 10, 470, 330), 18, outline="white", width=4)
    page.y = 56
    page.write(title, BOLD, 38, centred=True)
    for line in lines:
        page.y += 16
        page.write(line, SANS, 23, centred=True)
    return page


def _form(title: str, lines: list[str], rng: Random) -> Canvas:
    """A line is "label|value", or the text beside a tick box."""
    page = Canvas(420, 140 + 42 * len(lines), rng.choice(PAPERS))
    page.write(title, BOLD, 21, centred=True)
    page.y += 20
    for line in lines:
        if "|" in line:
            label, value = line.split("|")
            page.draw.text((150, page.y), value, "#1d3f8f", font(SERIF, 16))
            page.write(f"{label}:", BOLD, 15)
            page.rule()
        else:
            page.write(f"{rng.choice('☐☑')} {line}", SANS, 16)
        page.y += 10
    return page


def _card(title: str, lines: list[str], rng: Random) -> Canvas:
    name, *details = lines
    page, is_centred = Canvas(480, 280, rng.choice(PAPERS)), rng.random() < 0.5
    page.y = 0
    page.banner(title, rng.choice(ACCENTS), 22)
    page.write(name, SERIF, 30, centred=is_centred)
    for line in details:
        page.y += 10
        page.write(line, SANS, 18, centred=is_centred)
    return page


LAYOUTS = {
    "letter": _letter,
    "invoice": _invoice,
    "receipt": _receipt,
    "table": _table,
    "slide": _slide,
    "sign": _sign,
    "form": _form,
    "card": _card,
}
