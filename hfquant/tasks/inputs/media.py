"""Decodes images to 8-bit RGB, and audio to mono at a given rate."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hfquant.errors import InputError, optional_package

MAX_SECONDS = 30


def read_image(value: Any) -> Any:
    """Returns an RGB Pillow image from a path, a file's bytes, an array or a Pillow image."""
    pillow, operations = optional_package("PIL.Image", "data"), optional_package("PIL.ImageOps", "data")
    try:
        if isinstance(value, np.ndarray):
            value = pillow.fromarray(_eight_bits(_channels_last(value)))
        image = operations.exif_transpose(value if isinstance(value, pillow.Image) else pillow.open(_file(value)))
        if image.mode.startswith(("I", "F")):  # convert() would clip these to 0..255
            image = pillow.fromarray(_eight_bits(np.asarray(image)))
        if not image.has_transparency_data:
            return image.convert("RGB")
        # The colour under a transparent pixel is arbitrary. A viewer shows white there, unless that hides everything.
        image = image.convert("RGBA")
        for background in ("white", "black"):
            shown = pillow.alpha_composite(pillow.new("RGBA", image.size, background), image).convert("RGB")
            if shown.getextrema() != ((255, 255),) * 3 or image.getextrema()[3][1] == 0:
                break
        return shown
    except (OSError, ValueError, TypeError, SyntaxError, AttributeError, pillow.DecompressionBombError) as error:
        raise InputError(f"{_name(value)} is not a readable image: {error}") from None


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = np.moveaxis(pixels, 0, -1)
    return pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scales pixels to uint8 from the smallest usual range that holds them: 0..1, or 8, 12 or 16 bits.

    Where none does, or the picture would be nearly black, it is stretched from its own darkest to its brightest.
    """
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    tops = (1, 255) if pixels.dtype.kind in "fb" else (1, 255, 4095, 65535)
    slack = 0.02 if pixels.dtype.kind == "f" else 0  # resampling overshoots a little
    holding = [top for top in tops if low >= -slack * top and high <= (1 + slack) * top]
    if holding and (16 * high >= holding[0] or low == high):
        low, high = 0, holding[0]
    scaled = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) * (255 / (high - low or 1))
    return scaled.round().clip(0, 255).astype(np.uint8)


def read_waveform(value: Any, rate: int, seconds: int | None = MAX_SECONDS) -> np.ndarray:
    """Returns a clip's first `seconds`, or with None all of it, as mono float32 at `rate` samples a second.

    A bare array is assumed to be at that rate already.
    """
    if isinstance(value, Mapping):
        wave, own_rate = np.asarray(value["array"]), value.get("sampling_rate", rate)
    elif isinstance(value, np.ndarray):
        wave, own_rate = value, rate
    else:
        try:
            with optional_package("soundfile", "data").SoundFile(_file(value)) as file:
                wave, own_rate = file.read(seconds * file.samplerate if seconds else -1), file.samplerate
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{_name(value)} is not readable audio: {error}") from None
    if not wave.size:
        raise InputError(f"{_name(value)} holds no sound.")
    if wave.dtype in (np.int16, np.int32):  # PCM, as scipy reads a WAV file
        wave = wave / -float(np.iinfo(wave.dtype).min)
    wave = wave.mean(int(np.argmin(wave.shape))) if wave.ndim == 2 else wave
    if own_rate != rate:
        wave = optional_package("scipy.signal", "data").resample_poly(wave, rate, own_rate)
    return wave[: seconds and seconds * rate].astype(np.float32)


def _file(value: Any) -> Any:
    return io.BytesIO(value) if isinstance(value, bytes) else value


def _name(value: Any) -> str:
    return value.name if isinstance(value, Path) else "A sample"
