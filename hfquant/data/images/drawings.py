"""Synthetic images, drawn from a seed, which stand in for real ones so that a model's vision layers are run."""

import random
from typing import Any

import numpy as np

from hfquant.data.images.pictures import Picture
from hfquant.data.samples import Samples
from hfquant.errors import optional_package

COLOURS = {
    "red": (205, 40, 40),
    "orange": (240, 140, 30),
    "yellow": (245, 220, 50),
    "green": (45, 150, 65),
    "blue": (45, 90, 205),
    "purple": (125, 60, 165),
    "pink": (245, 160, 190),
    "brown": (115, 75, 45),
    "grey": (128, 128, 128),
    "black": (20, 20, 20),
    "white": (245, 245, 245),
}
SIZES = ((384, 384), (448, 336), (336, 448), (512, 288))
POLYGONS = {"triangle": 3, "square": 4, "hexagon": 6}  # each one's number of sides
BACKGROUNDS = ("cloudy", "shaded", "striped", "cloudy", "chequered")
WORDS = ("OPEN", "EXIT", "SALE", "HOTEL", "FERRY", "MARKET", "DANGER", "WELCOME", "STATION", "COFFEE")

Size = tuple[int, int]  # width and height


def drawn_images(purpose: str, count: int) -> Samples:
    """Draws images for a `purpose`, `probe` or `calibration`. A larger `count` only adds images at the end."""
    items = [_drawing(random.Random(f"{purpose} {number}"), number) for number in range(count)]
    return Samples("hfquant's synthetic drawings", items, built_in=True)


def _drawing(rng: random.Random, number: int) -> Picture:
    pillow, drawing = optional_package("PIL.Image", "data"), optional_package("PIL.ImageDraw", "data")
    noise, size = np.random.default_rng(rng.getrandbits(32)), rng.choice(SIZES)
    (colour, behind), pattern = rng.sample(list(COLOURS), 2), BACKGROUNDS[number % len(BACKGROUNDS)]
    shade = 0.55 + 0.6 * _pattern(pattern, size, noise)
    image = pillow.fromarray((shade[..., None] * COLOURS[behind]).clip(0, 255).astype(np.uint8))
    subject = SUBJECTS[number % len(SUBJECTS)](drawing.Draw(image), size, colour, rng)
    # Uneven light and grain, as a photograph has.
    pixels = np.asarray(image) * (0.8 + 0.3 * _clouds(size, noise))[..., None] + noise.normal(0, 3, (*size[::-1], 3))
    caption = f"{subject} on a {pattern} {behind} background"
    return Picture(pixels.clip(0, 255).astype(np.uint8), captions=(caption,))


def _pattern(name: str, size: Size, noise: np.random.Generator) -> np.ndarray:
    """Returns a background's brightness as [height, width], from 0 to 1."""
    if name == "cloudy":
        return _clouds(size, noise)
    (y, x), angle, period = np.indices(size[::-1]), noise.uniform(0, np.pi), noise.uniform(3, 16)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    if name == "striped":
        return _stretched(np.sin(along / period))
    return _stretched(np.sign(np.sin(along / period) * np.sin(across / period)) if name == "chequered" else along)


def _clouds(size: Size, noise: np.random.Generator) -> np.ndarray:
    """Returns [height, width] of noise whose amplitude falls with frequency, as that of natural scenes does."""
    frequency = np.hypot(np.fft.fftfreq(size[1])[:, None], np.fft.rfftfreq(size[0]))
    spectrum = np.fft.rfft2(noise.normal(size=size[::-1])) / frequency.clip(min=1 / max(size)) ** 1.4
    return _stretched(np.fft.irfft2(spectrum, size[::-1]))


def _stretched(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (values.max() - values.min())


# Each subject is drawn with a Pillow `ImageDraw`, and returns its description.


def _shapes(pen: Any, size: Size, colour: str, rng: random.Random) -> str:
    shape, count = rng.choice(["circle", *POLYGONS]), rng.randint(2, 4)
    for place in range(count):
        radius = min(size) / count * rng.uniform(0.3, 0.45)
        x, y = size[0] * (place + 0.5) / count, rng.uniform(radius, size[1] - radius)
        if shape == "circle":
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), COLOURS[colour])
        else:
            pen.regular_polygon((x, y, radius), POLYGONS[shape], rng.uniform(-20, 20), COLOURS[colour])
    return f"{('two', 'three', 'four')[count - 2]} {colour} {shape}s"


def _house(pen: Any, size: Size, colour: str, rng: random.Random) -> str:
    (width, height), side = size, min(size) * rng.uniform(0.3, 0.42)
    left, ground = width * rng.uniform(0.1, 0.25), height * rng.uniform(0.72, 0.85)
    top, tree = ground - side, width * rng.uniform(0.78, 0.85)
    pen.rectangle((0, ground - side / 8, width, height), (70, 120, 50))
    pen.rectangle((left, top, left + side, ground), COLOURS[colour], "black")
    pen.polygon([(left - side / 8, top), (left + side / 2, top - side / 2), (left + side * 9 / 8, top)], (90, 40, 35))
    pen.rectangle((left + side * 0.15, top + side * 0.45, left + side * 0.4, ground), (60, 40, 30))
    pen.rectangle(
        (left + side * 0.55, top + side * 0.25, left + side * 0.85, top + side * 0.55), (190, 220, 240), "black"
    )
    pen.line((tree, ground, tree, top), (80, 55, 35), int(side / 9))
    for _ in range(60):
        x, y = rng.gauss(tree, side / 7), rng.gauss(top, side / 6)
        pen.ellipse((x - 12, y - 12, x + 12, y + 12), (30, rng.randint(80, 150), 40))
    return f"a small {colour} house and a tree"


def _sign(pen: Any, size: Size, colour: str, rng: random.Random) -> str:
    (width, height), word = size, rng.choice(WORDS)
    font = optional_package("PIL.ImageFont", "data").load_default
    board = "white" if sum(COLOURS[colour]) < 400 else "black"
    pen.rounded_rectangle((width * 0.08, height * 0.25, width * 0.92, height * 0.75), 14, COLOURS[board])
    pen.text((width * 0.14, height * 0.3), word, COLOURS[colour], font(width // 8))
    hours = f"Daily from {rng.randint(6, 11)}:30 to {rng.randint(16, 22)}:00"
    pen.text((width * 0.14, height * 0.6), hours, COLOURS[colour], font(width // 18))
    return f"a sign that says {word}"


def _chart(pen: Any, size: Size, colour: str, rng: random.Random) -> str:
    (width, height), count = size, rng.randint(4, 8)
    step, axis = width * 0.8 / count, height * 0.85
    for place in range(count):
        left = width * 0.1 + step * place
        pen.rectangle((left + 6, axis * rng.uniform(0.15, 0.9), left + step - 6, axis), COLOURS[colour])
        pen.text((left + 8, axis + 6), str(2001 + place), "black")
    pen.line((width * 0.1, height * 0.1, width * 0.1, axis, width * 0.9, axis), "black", 3)
    return f"a chart of {colour} bars"


SUBJECTS = (_shapes, _house, _sign, _chart)
