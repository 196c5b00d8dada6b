"""Each part of the visibility rule against values worked out from its definition, on kernels and the reference."""

from dataclasses import replace

import pytest
import torch
from support.cases import assert_probe, indices, make_case

import pagefold as pf
from pagefold import Mask

IMAGE = {"spans": [[(2, 6)]]}
TREE = {"tree": [0b0001, 0b0011, 0b0101, 0b1101]}  # a root with two children, the second of which has a child

# (query_len, seq_len), mask, the batch's other tensors, then for each token the mean and the number of keys it sees.
PROBES = {
    "window-4": ((1, 10), Mask(window=4), {}, [7.5], [4]),
    "window-1": ((1, 10), Mask(window=1), {}, [9], [1]),
    "window-exact": ((1, 10), Mask(window=10), {}, [4.5], [10]),
    "window-longer": ((1, 10), Mask(window=11), {}, [4.5], [10]),
    "window-past-int64": ((1, 10), Mask(window=2**70), {}, [4.5], [10]),
    "causal-aligns-to-the-end": ((2, 5), Mask(), {}, [1.5, 2], [4, 5]),
    "not-causal": ((2, 5), Mask(False), {}, [2, 2], [5, 5]),
    "not-causal-window": ((4, 4), Mask(False, 2), {}, [1.5, 1.5, 2, 2.5], [4, 4, 3, 2]),
    "lookahead": ((4, 4), Mask(False, lookahead=1), {}, [0.5, 1, 1.5, 1.5], [2, 3, 4, 4]),
    "lookahead-0": ((2, 5), Mask(False, lookahead=0), {}, [1.5, 2], [4, 5]),
    "lookahead-window": ((5, 5), Mask(False, 2, lookahead=1), {}, [0.5, 1, 2, 3, 3.5], [2, 3, 3, 3, 2]),
    "chunk": ((4, 10), Mask(chunk=4), {}, [5, 5.5, 8, 8.5], [3, 4, 1, 2]),
    "chunk-not-causal": ((4, 10), Mask(False, chunk=4), {}, [5.5, 5.5, 8.5, 8.5], [4, 4, 2, 2]),
    "chunk-window": ((4, 10), Mask(window=2, chunk=4), {}, [5.5, 6.5, 8, 8.5], [2, 2, 1, 2]),
    "sink-tokens": ((1, 40), Mask(window=3, sink_tokens=2), {}, [23], [5]),
    "sink-tokens-count-once": ((5, 5), Mask(window=2, sink_tokens=2), {}, [0, 0.5, 1, 1.5, 2], [1, 2, 3, 4, 4]),
    "sink-tokens-chunk": ((1, 10), Mask(chunk=4, sink_tokens=1), {}, [17 / 3], [3]),
    "first-key": ((1, 10), Mask(), {"first_key": [3]}, [6], [7]),
    "first-key-left-padding": ((4, 4), Mask(), {"first_key": [2]}, [0, 0, 2, 2.5], [0, 0, 1, 2]),
    "first-key-hides-sinks": ((1, 10), Mask(window=2, sink_tokens=3), {"first_key": [1]}, [5], [4]),
    "first-key-past-the-end": ((1, 10), Mask(sink_tokens=3), {"first_key": [11]}, [0], [0]),
    "span-whole": ((6, 7), Mask(window=2), IMAGE, [0.5, 3, 3.5, 3.5, 3.5, 5.5], [2, 5, 4, 4, 4, 2]),
    "span-within-window": (
        (6, 7),
        Mask(window=2, span_reach=(0, None)),
        IMAGE,
        [0.5, 3, 3.5, 4, 4.5, 5.5],
        [2, 5, 4, 3, 2, 2],
    ),
    "span-reach": ((6, 7), Mask(window=2, span_reach=(2, 1)), IMAGE, [0.5, 2, 3, 3.5, 4, 5.5], [2, 3, 3, 4, 3, 2]),
    "span-past-the-end": ((2, 5), Mask(), {"spans": [[(3, 99)]]}, [2, 2], [5, 5]),
    "span-padding": ((2, 5), Mask(), {"spans": [[(3, 3), (0, 0)]]}, [1.5, 2], [4, 5]),
    "tree": ((4, 8), Mask(), TREE, [2, 2.5, 16 / 6, 23 / 7], [5, 6, 6, 7]),
    "tree-window-by-depth": ((4, 8), Mask(window=2), TREE, [3.5, 4.5, 5, 6.5], [2, 2, 2, 2]),
    "more-tokens-than-keys": ((4, 2), Mask(), {}, [0, 0, 0, 0.5], [0, 0, 1, 2]),
    "more-tokens-than-keys-not-causal": ((4, 2), Mask(False), {}, [0.5] * 4, [2] * 4),
}


@pytest.mark.parametrize("name", PROBES)
def test_kernels_see_the_right_keys(backend, name):
    lengths, mask, extras, means, counts = PROBES[name]
    assert_probe(make_case([lengths], backend.device, mask=mask, probe=True, **extras).run(), means, counts)


@pytest.mark.parametrize("name", PROBES)
def test_the_reference_sees_the_right_keys(name):
    lengths, mask, extras, means, counts = PROBES[name]
    assert_probe(make_case([lengths], mask=mask, probe=True, **extras).exact(), means, counts)


@pytest.mark.parametrize(
    ("mask", "flags", "means", "counts"),
    [
        (Mask(), [True, False], [1, 1.5, 2, 2, 2, 2], [3, 4, 5, 5, 5, 5]),
        (Mask(False, lookahead=1), [0, 256], [1.5, 2, 2, 1, 1.5, 2], [4, 5, 5, 3, 4, 5]),
    ],
    ids=["bool", "int32"],
)
def test_causality_by_request_takes_the_place_of_the_masks(backend, mask, flags, means, counts):
    case = make_case([(3, 5)] * 2, backend.device, mask=mask, causal=flags, probe=True)
    for result in (case.run(), case.exact()):
        assert_probe(result, means, counts)


def test_sink_tokens_by_request_take_the_place_of_the_masks(backend):
    options = {"mask": Mask(window=3, sink_tokens=7), "sink_tokens": [0, 2, 20, 2**63 - 1], "index_dtype": torch.int64}
    case = make_case([(1, 80)] * 4, backend.device, probe=True, **options)
    for result in (case.run(), case.exact()):
        assert_probe(result, [78, 47, 424 / 23, 39.5], [3, 5, 23, 80])


def test_a_span_across_tiles(backend):
    out, lse = make_case([(300, 300)], backend.device, spans=[[(10, 266)]], probe=True).run()
    assert_probe((out[9:267], lse[9:267]), [4.5, *[132.5] * 256, 133], [10, *[266] * 256, 267])


def test_a_tree_of_64_uses_the_sign_bit(backend):
    star = [1, *(1 | 1 << token for token in range(1, 63)), 1 - 2**63]
    result = make_case([(64, 64)], backend.device, tree=star, probe=True).run()
    assert_probe(result, [token / 2 for token in range(64)], [1, *[2] * 63])


def test_a_request_whose_words_are_0_is_an_ordinary_one_of_any_length(backend):
    requests, mask = [(70, 90), (4, 8), (3, 2)], Mask(False, 5, lookahead=1)
    options = {"heads": (2, 1), "dims": (16, 16), "mask": mask, "probe": True}
    case = make_case(requests, backend.device, tree=[0] * 70 + TREE["tree"] + [0] * 3, **options)
    means = [*(position - 1.5 for position in range(20, 89)), 87, 2, 3, 3.2, 4.4, 0, 0.5, 0.5]
    for result in (case.run(), case.exact()):
        assert_probe(result, means, [6] * 69 + [5] * 5 + [1, 2, 2])


@pytest.mark.parametrize("window", [None, 3, 9])
def test_a_path_of_a_tree_equals_the_linear_sequence(backend, window):
    cached, path = 20, [0, 2, 3, 5]
    words = [0b000001, 0b000011, 0b000101, 0b001101, 0b010011, 0b101101]
    options = {"mask": Mask(window=window), "page_size": None, "alibi_slopes": torch.linspace(0.05, 0.8, 8)}
    tree = make_case([(6, cached + 6)], backend.device, tree=words, **options)
    keys = [*range(cached), *(cached + token for token in path)]
    linear = replace(
        tree,
        q=tree.q[path],
        cache=pf.Cache(tree.cache.k[keys], tree.cache.v[keys]),
        batch=pf.Batch(indices([0, 4], backend.device), indices([cached + 4], backend.device)),
    )
    out, lse = tree.run()
    linear.check((out[path], lse[path]))


@pytest.mark.parametrize("splits", [1, 3])
def test_tiles_that_some_rows_cannot_see_at_all(backend, force_splits, splits):
    """Between the sinks and a short window lie whole tiles of keys, and most rows see nothing of most splits."""
    force_splits(splits)
    make_case([(70, 400), (1, 400)], backend.device, mask=Mask(window=2, sink_tokens=1)).check()


@pytest.mark.parametrize("edge", [16, 32, 64, 128, 256, 512])
def test_lengths_and_windows_around_tile_edges(device, edge):
    around = (edge - 1, edge, edge + 1)
    make_case([(new, length) for length in around for new in (1, length)], device).check()
    for window in around:
        make_case([(1, 2 * edge), (edge + 1, 3 * edge)], device, mask=Mask(window=window)).check()
