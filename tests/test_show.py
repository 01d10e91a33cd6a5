"""`mask.show`, as text and as an image."""

import struct
import tracemalloc
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from attnhub import SpecError, masks

PER_HEAD = np.eye(2, dtype=bool).reshape(1, 2, 1, 2)


def words(picture):
    return " ".join(line.replace(" ", "") for line in str(picture).splitlines())


@pytest.mark.parametrize(
    ("mask", "keywords", "picture"),
    [
        (masks.window(), {}, "## ##"),
        (~masks.window(), {}, ".. .."),
        (masks.causal(), {"align": "end"}, "##. ###"),
        (masks.causal(), {"q_offset": np.int32([0, 1]), "kv_offset": 1, "b": 1}, "#.. ##."),
        (masks.prefix(np.int32([[0, 0], [2, 0]])), {"b": 2}, "##."),
        (masks.custom(lambda b, h, i, j: (j == b) | (j == h)), {"b": 1, "h": 3}, ".#.#"),
        (masks.blocks(PER_HEAD, 2), {"h": 1, "b": 5}, "..## ..##"),
        (masks.blocks(PER_HEAD, 2), {"h": 1, "hq": 4}, "##.. ##.."),
        (masks.selected(np.int32([[[[1], [-1]]], [[[0], [1]]]]), 2), {"b": 1}, "##. ..#"),
    ],
)
def test_small_mask_is_drawn_pair_by_pair(mask, keywords, picture):
    rows = picture.split()
    assert words(mask.show(len(rows), len(rows[0]), **keywords)) == picture


@pytest.mark.parametrize(
    "keep",
    [
        torch.tensor([0.0, 1], dtype=torch.bfloat16, requires_grad=True),
        jnp.array([0, 1], jnp.bfloat16),
        np.int8([0, 1]),
    ],
    ids=["torch", "jax", "numpy"],
)
def test_arrays_of_any_framework_are_read(keep):
    assert words(masks.key_padding(keep).show(1, 2)) == ".#"


def test_cells_hold_exact_shares_up_to_a_thousand_tokens():
    keep = np.random.default_rng(0).random((1000, 70)) < 0.5
    picture = (masks.array(keep) & masks.window(500, 9)).show(1000, 70, align="start")
    padded = np.pad(np.triu(np.tril(keep, 9), -500).astype(float), ((0, 24), (0, 2)), constant_values=np.nan)
    np.testing.assert_allclose(picture.shares(32, 3), np.nanmean(padded.reshape(32, 32, 24, 3), (1, 3)))
    assert repr(picture).endswith("\nEach cell is 32 x 3 pairs, from . (none) to # (all kept).")


def test_a_billion_tokens_take_little_memory_and_show_a_thin_strided_band():
    mask = masks.sliding_window(64) & masks.custom(lambda b, h, i, j: (i - j) % 4 == 1)
    tracemalloc.start()
    rows = repr(mask.show(10**9, 10**9)).splitlines()[:-1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24
    assert [row.split() for row in rows] == np.where(np.eye(32), ":", ".").tolist()


@pytest.mark.parametrize(("size", "pixels"), [(4, 64), (5000, 250)])
def test_image_is_a_png_that_is_dark_where_pairs_are_kept(size, pixels):
    png, chunks = masks.causal().show(size, size)._repr_png_(), {}
    assert png.startswith(b"\x89PNG\r\n\x1a\n")
    at = 8
    while at < len(png):
        end = at + 8 + int.from_bytes(png[at : at + 4])
        assert zlib.crc32(png[at + 4 : end]) == int.from_bytes(png[end : end + 4])
        chunks[png[at + 4 : at + 8]], at = png[at + 8 : end], end + 4
    assert struct.unpack(">II", chunks[b"IHDR"][:8]) == (pixels, pixels)
    red = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(pixels, -1)[:, 1::3]
    assert red[-1, 0] < 50 and red[0, -1] > 200


@pytest.mark.parametrize(
    ("show", "message"),
    [
        (lambda: masks.causal().show(2, 3), "align='start'"),
        (lambda: masks.causal().show(0, 3), "sq must be at least 1"),
        (lambda: masks.causal().show(2, 2.0), "sk must be a Python integer, got 2.0"),
        (lambda: masks.prefix(1).show(2, 2**31), "2147483648 tokens; the limit is 2"),
        (lambda: masks.prefix(np.int32([1, 2])).show(2, 2, b=2), r"b is 2. It must lie in \[0, 1\]"),
        (lambda: masks.blocks(PER_HEAD, 2).show(2, 4, h=2), r"h is 2. It must lie in \[0, 1\]"),
        (lambda: masks.segments(np.int32([1, 2])).show(3, 3), r"ids has shape \[2\]"),
        (lambda: masks.chunks(np.int32([0])).show(2, 2), "size must be at least 1, got 0"),
        (lambda: jax.jit(lambda n: masks.prefix(n).show(2, 2))(1), "outside jit"),
    ],
)
def test_mistake_is_explained(show, message):
    with pytest.raises(SpecError, match=message):
        show()
