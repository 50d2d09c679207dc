"""Two kinds of traffic to learn from. The requests of one kind are all different."""

import io
from random import Random

from PIL import Image, ImageDraw, ImageFont

from integration.support.asking import image_parts
from tests.support.zoo import data_uri

TOPICS = (
    "tides, volcanoes, photosynthesis, inflation, vaccines, earthquakes, black holes, democracy, "
    "recycling, sleep, the internet, electric cars, bees, glaciers, antibiotics, the stock market, "
    "rainbows, batteries, coral reefs, the Roman Empire, meditation, solar panels, evolution, "
    "encryption, hurricanes, the printing press, coffee, jazz, chess, DNA, gravity, taxes, "
    "deserts, bird migration, composting, airplanes, the immune system, insurance, magnets, "
    "libraries, fermentation, wind power, the Moon, memory, bridges, rainforests, databases, "
    "exercise, the Renaissance, satellites, rivers, advertising, robots, the water cycle, "
    "interest rates, photography, fossils, trains, whales, public speaking"
)
FORMS = (
    "Explain {} to a beginner.",
    "Write a short essay about {}.",
    "What should everyone know about {}?",
    "Why should people care about {}? Give several reasons.",
    "Describe some common misconceptions about {}.",
    "Give an overview of {}, with examples.",
)
NAMES = "Alder Birch Castle Delta Ember Fjord Grove Harbor Iris Juniper Lumen Maple Nova Pine"
GOODS = "Paper Toner Cables Chairs Lamps Desks Paint Bolts Gloves Tape Boxes Filters Labels Mugs"
TO_JSON = (
    "Convert this invoice to JSON, with the vendor, invoice number, date, customer, items "
    "and total."
)


def questions(count):
    prompts = [form.format(topic) for topic in TOPICS.split(", ") for form in FORMS]
    return Random(0).sample(prompts, count)


def invoices(count):
    pictures = (data_uri(draw_invoice(Random(seed))) for seed in range(count))
    return [[*image_parts(picture), {"type": "text", "text": TO_JSON}] for picture in pictures]


def draw_invoice(rng):
    image, font = Image.new("RGB", (512, 512), "white"), ImageFont.load_default(21)
    draw, (vendor, customer) = ImageDraw.Draw(image), rng.sample(NAMES.split(), 2)
    trade = rng.choice(["Supplies", "Trading", "Works", "Office"])
    draw.text((30, 20), f"{vendor} {trade} Ltd", "black", ImageFont.load_default(30))
    head = (
        f"Invoice number: {rng.randint(1000, 99999)}\n"
        f"Date: {rng.randint(2019, 2026)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}\n"
        f"Customer: {customer} {rng.choice(['Cafe', 'School', 'Clinic', 'Hotel'])}"
    )
    draw.text((30, 80), head, "black", font, spacing=12)
    goods = rng.sample(GOODS.split(), rng.randint(2, 4))
    items = [(good, rng.randint(1, 9), rng.randint(2, 89)) for good in goods]
    rows = [("Item", "Quantity", "Price"), *((g, str(n), f"${p}.00") for g, n, p in items)]
    for line, row in enumerate(rows):
        for left, cell in zip((30, 220, 380), row, strict=True):
            draw.text((left, 210 + 36 * line), cell, "black", font)
    draw.text((280, 440), f"Total: ${sum(n * p for _, n, p in items)}.00", "black", font)
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
