"""What each built-in mask keeps, drawn by running attention, and how masks combine."""

import functools
import operator
import pickle

import pytest
import torch

import attnhub
from attnhub import Spec, masks
from attnhub.plugin import key_ranges, query_ranges, tile_intervals

FAR = 2**30


def draw(spec, sq, sk):
    """One word a query, with # for each key that it sees."""
    q, k, v = torch.zeros(1, sq, 1, 1), torch.zeros(1, sk, 1, 1), torch.eye(sk).view(1, sk, 1, sk)
    return " ".join("".join(".#"[x > 0] for x in row) for row in attnhub.attention(spec, q, k, v)[0, :, 0].tolist())


def problem_of(mask):
    x = torch.zeros(1, 4, 1, 8)
    return attnhub.explain(Spec(mask=mask), x, x, x).problem


@pytest.mark.parametrize(
    ("spec", "picture"),
    [
        (Spec(mask=masks.causal()), "#.. ##. ###"),
        (Spec(mask=masks.causal(), align="start"), "#... ##.."),
        (Spec(mask=masks.causal(), align="end"), ".. #. ##"),
        (Spec(mask=masks.causal(), kv_offset=1), "... #.. ##."),
        (Spec(mask=masks.window(1)), "### ### .##"),
        (Spec(mask=masks.window(0, 1)), "##. .## ..#"),
        (Spec(mask=masks.window(2**70, 2**70)), "### ### ###"),
        (Spec(mask=~masks.window()), "... ... ..."),
        (Spec(mask=masks.sliding_window(2)), "#.. ##. .##"),
        (Spec(mask=masks.sliding_window(torch.tensor(2**40))), "#.. ##. ###"),
        (Spec(mask=masks.causal() | masks.prefix(2)), "##. ##. ###"),
        (Spec(mask=masks.prefix(3), kv_offset=2), "#.. #.."),
        (Spec(mask=masks.chunks(2), q_offset=-1, kv_offset=-2), "##.. ..## ..##"),
        (Spec(mask=masks.segments(torch.tensor([7, 2, 7]))), "#.# .#. #.#"),
        (Spec(mask=masks.key_padding(torch.tensor([0, 1, 1]))), ".## .##"),
        (Spec(mask=masks.compressed()), ".. #. #. ##"),
        (Spec(mask=masks.compressed(3, 2), q_offset=3), "#.. ##."),
        (Spec(mask=masks.neighborhood((2, 3), (1, 0))), "#..#.. .#..#. ..#..# #..#.. .#..#. ..#..#"),
        (Spec(mask=masks.neighborhood(3, 1), q_offset=1), "###. .##. ...."),
        (Spec(mask=masks.blocks(torch.eye(2).bool(), (1, 2))), "##. ..#"),
        (Spec(mask=masks.selected(torch.tensor([[[[1, -1], [0, 0], [-1, 7]]]]), 2)), "..# ##. ..."),
        (Spec(mask=masks.selected(torch.zeros(1, 1, 2, 0, dtype=torch.int32), 2)), ".. .."),
        (Spec(mask=~masks.array(torch.eye(2).bool())), ".# #."),
        (Spec(mask=masks.custom(lambda b, h, i, j: (i - j) % 2 == 0) & masks.causal()), "#.. .#. #.#"),
        (Spec(mask=masks.causal(), q_offset=FAR), "### ### ###"),
        (Spec(mask=masks.window(0, 1), q_offset=FAR, kv_offset=FAR), "##. .## ..#"),
        (Spec(mask=masks.chunks(4), q_offset=FAR - 1, kv_offset=FAR - 2), "##. ..# ..#"),
    ],
    ids=repr,
)
def test_mask_keeps_its_picture(spec, picture):
    rows = picture.split()
    assert draw(spec, len(rows), len(rows[0])) == picture


@pytest.mark.parametrize(
    ("mask", "window"),
    [
        (masks.causal(), (None, 0)),
        (masks.sliding_window(1), (0, 0)),
        (masks.causal() & masks.window(5, 3) & masks.window(7), (5, 0)),
        (masks.window(2**40, 1), (FAR, 1)),
        (masks.window(torch.tensor(3)), None),
        (masks.causal() | masks.window(1, 1), None),
        (masks.causal() & masks.prefix(1), None),
        (~masks.causal(), None),
    ],
    ids=repr,
)
def test_plain_windows_are_recognised(mask, window):
    assert problem_of(mask).window == window


def test_chain_deeper_than_pythons_stack_works():
    mask = functools.reduce(operator.or_, [masks.prefix(2)] * 1200, masks.causal())
    assert pickle.loads(pickle.dumps(mask)) == mask
    assert repr(mask).count("prefix(2)") == 1200
    lowered = problem_of(mask).mask
    assert key_ranges(lowered).rest is None and query_ranges(lowered).rest is None
    assert len(tile_intervals(lowered).query_terms) == 1
    assert draw(Spec(mask=mask), 3, 3) == "##. ##. ###"


def test_graph_survives_pickling_as_the_same_object():
    lowered = problem_of(masks.causal() & masks.chunks(2)).mask
    assert pickle.loads(pickle.dumps(lowered)) is lowered
