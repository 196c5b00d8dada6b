"""SGLang's backend under SGLang's base class, with a stand-in for the model runner, against the reference."""

import logging
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import gpu
from support.cases import FP8, assert_same_bits, make_case, random_tree
from support.sglang_runner import Graph, Runner, alone, check, drafts_of, needs_interface, tree_mask, unscaled

import pagefold as pf
from pagefold.engines.sglang import _step
from pagefold.engines.sglang._images import Images

pytestmark = needs_interface

MIXED, DECODES = [(40, 300), (1, 77), (19, 19), (1, 1)], [(1, 33), (1, 290), (1, 2)]
LAYERS = {
    "plain": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "window": {"mask": pf.Mask(window=20)},
    "chunks": {"mask": pf.Mask(chunk=32)},
    "sinks and soft cap": {"sink_logits": torch.linspace(-1, 2, 8), "softcap": 1.5},
    "narrow values": {"dims": (96, 64)},
    "e4m3": {"kv_dtype": FP8[0]},
    "e5m2": {"kv_dtype": FP8[1]},
    "latent": {"latent": True, "dims": (576, 512)},
    "latent e4m3": {"latent": True, "dims": (576, 512), "kv_dtype": FP8[0]},
}


@pytest.fixture(scope="module")
def sglang():
    with alone() as names:
        yield names


def case_of(requests, device="cpu", **options):
    case = make_case(requests, device, page_size=None, **options)
    return unscaled(case) if options.get("latent") else case


def trees(lens, drafts, device="cpu", seed=0, **options):
    rng = random.Random(seed)
    words = [word for _ in lens for word in random_tree(rng, drafts)]
    return case_of([(drafts, length + drafts) for length in lens], device, tree=words, seed=seed, **options)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_mixed_step_and_a_decode(sglang, device, layer, page_size):
    for requests, mode in ((MIXED, "MIXED"), (DECODES, "DECODE")):
        case = case_of(requests, device, **LAYERS[layer])
        check(case, Runner(sglang, case, page_size).run(case, mode))


@pytest.mark.parametrize("page_size", [1, 16])
def test_windows_in_their_own_pool(sglang, backend, page_size):
    case = case_of(MIXED, backend.device, mask=pf.Mask(window=20))
    check(case, Runner(sglang, case, page_size, window_pool=True).run(case, "MIXED"))


def test_a_step_needs_no_lengths_on_the_host(sglang, device):
    case = case_of(DECODES, device)
    check(case, Runner(sglang, case).run(case, "DECODE", seq_lens_cpu=None))


def test_a_prefills_graph_gets_the_result_in_its_buffer(sglang, device):
    case = case_of(MIXED, device)
    Runner(sglang, case).run(case, _attn_output=(buffer := torch.zeros_like(case.q).flatten(1)))
    check(case, buffer)


def test_a_layer_that_shares_a_cache_has_its_writers_scales_and_plan(sglang, device, calls):
    runner = Runner(sglang, case := case_of(MIXED, device, kv_dtype=FP8[0]))
    batch, tokens = runner.step(case, "MIXED")
    runner.backend.init_forward_metadata(batch)
    first, runner.layer = runner.attend(batch, tokens), type(runner.layer)(case)
    runner.layer.k_scale = runner.layer.v_scale = None
    assert_same_bits(runner.attend(batch, (tokens[0], None, None), save_kv_cache=False), first)
    assert calls == {"fill": 1, "append": 1, "attend": 2}


@pytest.mark.parametrize("layer", ["latent", "latent e4m3"])
def test_a_latent_and_its_query_come_in_two_parts(sglang, device, calls, layer):
    runner = Runner(sglang, case := case_of(MIXED, device, **LAYERS[layer]))
    batch, (_, k, v) = runner.step(case, "MIXED")
    runner.backend.init_forward_metadata(batch)
    q = case.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)  # as a batched product leaves it
    check(case, runner.attend(batch, (q, v, v), q_rope=case.q[..., 512:], k_rope=k[..., 512:]))
    assert calls["append"] == 1


def test_mla_expands_all_keys_at_once_or_the_cached_ones_in_chunks(sglang, device):
    requests, chunk = [(20, 70), (7, 7), (3, 12)], 32
    runner = Runner(sglang, latents := case_of(requests, device, **LAYERS["latent"]))
    case = case_of(requests, device, heads=(8, 8), dims=(192, 128))
    runner.layer, (batch, _) = type(runner.layer)(case), runner.step(latents, "EXTEND")
    runner.backend.init_forward_metadata(batch)
    keys = torch.arange(89, device=device).split([length for _, length in requests])

    def attend(rows, **fields):
        vars(batch).update(fields)
        rows = torch.cat(rows)
        return runner.attend(batch, (case.q, case.cache.k[rows], case.cache.v[rows]), save_kv_cache=False)

    with pytest.raises(ValueError, match="MLA that expands only the new keys"):
        attend(keys)
    check(case, attend(keys, attn_attend_prefix_cache=False, mha_one_shot=True))
    cached, new = zip(*(own.split([len(own) - n, n]) for own, (n, _) in zip(keys, requests, strict=True)), strict=True)
    parts = [attend(new, mha_one_shot=None, mha_return_lse=True)]
    chunks = [[own[start : start + chunk] for own in cached] for start in (0, chunk)]
    batch.prefix_chunk_seq_lens = torch.tensor([[len(own) for own in each] for each in chunks], device=device)
    parts += [attend(each, attn_attend_prefix_cache=True, prefix_chunk_idx=n) for n, each in enumerate(chunks)]
    check_merged(case, parts)


@pytest.mark.parametrize(
    ("paths", "groups"),
    [
        (["abcdefg", "abcdexy", "abcde"], [(3, 5)]),
        (["abc", "abc"], [(2, 3)]),
        (["axy", "abcdef", "abcdef", "", "z", "abcd", "abcx"], [(1, 3), (2, 6), (1, 0), (1, 1), (2, 3)]),
    ],
)
def test_mla_expands_a_shared_prefix_once(sglang, device, paths, groups):
    """A letter is a cached key, which requests share if they have the same letters up to it."""
    from pagefold.engines.sglang._shared_prefixes import find_groups, give_chunks

    requests = [(new := 2 + index, len(path) + new) for index, path in enumerate(paths)]
    runner = Runner(sglang, latents := case_of(requests, device, **LAYERS["latent"]))
    case = case_of(requests, device, heads=(8, 8), dims=(192, 128))
    runner.layer, (batch, _) = type(runner.layer)(case), runner.step(latents, "EXTEND")
    runner.backend.init_forward_metadata(batch)
    table, slots, new_rows, row = torch.zeros(len(paths), 7, dtype=torch.int32), {}, [], 0
    for request, (path, (_, length)) in enumerate(zip(paths, requests, strict=True)):
        for at in range(len(path)):
            table[request, at] = slot = slots.setdefault(path[: at + 1], row + at)
            case.cache.k[row + at], case.cache.v[row + at] = case.cache.k[slot], case.cache.v[slot]
        new_rows, row = [*new_rows, *range(row + len(path), row + length)], row + length
    found = find_groups(table := table.to(device), batch.extend_prefix_lens_cpu)
    assert [(len(members), keys) for members, keys in found] == groups
    give_chunks(batch, table, found)
    parts, batch.mha_return_lse = [], True
    for chunk, rows in enumerate([new_rows, *batch.prefix_chunk_kv_indices], -1):
        batch.attn_attend_prefix_cache, batch.prefix_chunk_idx = chunk >= 0, chunk
        parts.append(runner.attend(batch, (case.q, case.cache.k[rows], case.cache.v[rows]), save_kv_cache=False))
    assert batch.num_prefix_chunks == len(parts) - 1
    check_merged(case, parts)


def check_merged(case, parts):
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    check(case, (outs * lses.softmax(0)[..., None]).sum(0).to(case.q.dtype).flatten(1))


def images(*ranges, is_image=True):
    return SimpleNamespace(mm_items=[SimpleNamespace(is_image=lambda: is_image, offsets=ranges)])


@pytest.mark.parametrize(
    ("where", "mask", "seen"),
    [
        (Images.EVERYWHERE, pf.Mask(), True),
        (Images.EVERYWHERE, pf.Mask(window=8, span_reach=(0, None)), True),
        (Images.IN_WINDOWS, pf.Mask(window=8, span_reach=(0, None)), True),
        (Images.IN_WINDOWS, pf.Mask(), False),
        (None, pf.Mask(), False),
    ],
)
def test_images(sglang, device, where, mask, seen):
    """The first starts in the cached prefix. Sounds stay causal."""
    spans = [[(250, 270), (280, 300)], *[[(0, 0)] * 2] * 3]
    case = case_of(MIXED, device, mask=mask, spans=spans if seen else None)
    inputs = [images((250, 269), (280, 299)), None, images((2, 9), is_image=False), None]
    check(case, Runner(sglang, case, images=where).run(case, "MIXED", mm_inputs=inputs))


def test_an_image_that_the_step_cuts_is_refused(sglang):
    case = case_of([(10, 10)])
    with pytest.raises(ValueError, match="ends inside an image"):
        Runner(sglang, case, images=Images.EVERYWHERE).run(case, mm_inputs=[images((4, 10))])


@pytest.mark.parametrize("drafts", [1, 7, 64])
def test_a_trees_mask_becomes_its_words_beside_padding(sglang, device, drafts):
    case = trees([30, 1, 9], drafts, device)
    cached, kept = (
        torch.cat([case.batch.seq_lens - drafts, case.batch.seq_lens.new_ones(2)]),
        Runner(sglang, case).trees,
    )
    kept.load(drafts_of(case), cached)
    words = kept.words(torch.arange(6, device=device) * drafts)
    assert torch.equal(words[: 3 * drafts], case.batch.tree) and len(words) == 5 * drafts


@pytest.mark.parametrize("layer", ["plain", "window", "latent"])
def test_draft_trees_and_chains(sglang, device, layer):
    for case in (trees([30, 280, 1], 6, device, **LAYERS[layer]), case_of([(4, 9), (4, 259)], device, **LAYERS[layer])):
        check(case, Runner(sglang, case).run(case, "TARGET_VERIFY"))


def test_an_invariant_backend_gives_a_token_the_same_bits_alone(sglang, device):
    case = case_of([(40, 300)], device)
    last = replace(case, q=case.q[-1:], batch=replace(case.batch, query_offsets=case.batch.query_offsets.clamp(max=1)))
    runner = Runner(sglang, case, invariant=True)
    assert_same_bits(runner.run(last, "DECODE"), runner.run(case)[-1:])


@pytest.mark.parametrize(("page_size", "window_pool"), [(1, False), (16, False), (1, True), (16, True)])
def test_a_graph_of_decodes_replays_with_other_requests(sglang, device, page_size, window_pool):
    options = LAYERS["window" if window_pool else "plain"]
    runner = Runner(sglang, first := case_of(DECODES, device, **options), page_size, window_pool)
    graph = Graph(runner, first, "DECODE", requests=4)
    for seed, requests in enumerate([DECODES, [(1, 600)], [(1, 5), (1, 400), (1, 17), (1, 64)]]):
        runner.run(case_of(MIXED, device, **options))  # an eager step in between
        graph.load(case := case_of(requests, device, seed=seed, **options))
        check(case, graph.replay())


def test_graphs_of_two_sizes_replay_with_other_trees(sglang, device):
    runner = Runner(sglang, first := trees([5], 6, device))
    graphs = {requests: Graph(runner, first, "TARGET_VERIFY", requests) for requests in (4, 2)}
    for seed, lens in enumerate([[30, 280, 1], [594], [7, 7, 100, 3], [2, 50]]):
        graph = graphs[2 if len(lens) <= 2 else 4]
        graph.load(case := trees(lens, 6, device, seed))
        check(case, graph.replay())


def test_a_tree_that_eagle_writes_after_the_step_was_prepared(sglang, device):
    """As when SGLang prepares it on another stream, beside the drafter."""
    runner = Runner(sglang, case := trees([30, 9], 6, device))
    graph, masks = Graph(runner, case, "TARGET_VERIFY", requests=2), runner.trees.masks.flatten()
    graph.load(case)
    masks[:72] = tree_mask(later := trees([30, 9], 6, device, seed=1), False)
    check(replace(case, batch=replace(case.batch, tree=later.batch.tree)), graph.replay())

    batch, tokens = runner.step(case, "TARGET_VERIFY")
    batch.spec_info.custom_mask = masks
    runner.backend.init_forward_metadata(batch)
    masks[:72] = tree_mask(case, False)
    check(case, runner.attend(batch, tokens))


def test_a_graph_of_a_drafters_pass_over_accepted_tokens(sglang, device):
    runner = Runner(sglang, first := case_of([(4, 9)], device))
    graph = Graph(runner, first, "DRAFT_EXTEND_V2", requests=3)
    graph.load(case := case_of([(4, 300), (4, 5)], device))
    check(case, graph.replay())


@pytest.mark.parametrize("begin", ["init_forward_metadata", "init_forward_metadata_in_graph"])
@pytest.mark.parametrize(("branches", "page_size"), [(1, 16), (3, 1)])
def test_a_drafters_branch_sees_the_prefix_and_its_own_levels(sglang, device, branches, page_size, begin):
    """So its decodes are the paths of a tree of chains, in the order in which SGLang lays them."""
    levels, lens = 4, [30, 255]
    drafts = branches * levels
    words = [(2 ** (level + 1) - 1) << (branch * levels) for branch in range(branches) for level in range(levels)]
    case = case_of([(drafts, length + drafts) for length in lens], device, tree=words * len(lens))
    runner = Runner(sglang, case, page_size)
    batch, tokens = runner.step(case, "TARGET_VERIFY")
    batch.forward_mode, slots, outs = sglang.ForwardMode.DECODE, batch.out_cache_loc, []
    drafter = sglang.DrafterBackend([sglang.PagefoldBackend(runner) for _ in range(levels - 1)], branches)
    getattr(drafter, begin)(batch)
    for level, runner.backend in enumerate(drafter.attn_backends):
        batch.out_cache_loc = slots[level::levels]
        outs.append(runner.attend(batch, [each[level::levels] for each in tokens]))
    unfed = case.exact()[0][levels - 1 :: levels].flatten(1).to(case.q.dtype)
    check(case, torch.stack([*outs, unfed], 1).flatten(0, 1))


@pytest.mark.gpu
def test_no_step_synchronises(sglang):
    for case, mode in ((case_of(MIXED, "cuda"), "MIXED"), (trees([30, 9], 6, "cuda"), "TARGET_VERIFY")):
        runner = Runner(sglang, case, 16, window_pool=True)
        runner.run(case, mode)  # compiles
        batch, tokens = runner.step(case, mode)
        with gpu.no_synchronising():
            runner.backend.init_forward_metadata(batch)
            out = runner.attend(batch, tokens)
        check(case, out)


def test_the_log_names_each_kernel_once(sglang, caplog):
    _step._reported.clear()
    runner = Runner(sglang, case := case_of(MIXED, **LAYERS["window"]))
    with caplog.at_level(logging.INFO):
        for step, mode in ((case, "MIXED"), (case, "MIXED"), (case_of(DECODES, **LAYERS["window"]), "DECODE")):
            runner.run(step, mode)
    assert [line.partition(":")[0] for line in caplog.messages] == [
        f"pagefold runs {work} of 8/2 heads of 64/64 (float16 pages, window 20) on cpu"
        for work in ("prefill", "decode")
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("is_cross_attention", True, "cross attention"),
        ("attn_type", SimpleNamespace(value="encoder_only"), "attn_type=encoder_only"),
        ("logit_capping_method", "clamp", "logit_capping_method=clamp"),
        ("pos_encoding_mode", "ALIBI", "pos_encoding_mode=ALIBI"),
        ("xai_temperature_len", 1024, "xai_temperature_len"),
        ("window_anchor_at_start", True, "window_anchor_at_start"),
        ("out_dtype", torch.float32, "out_dtype"),
        ("v_head_dim", 640, "heads of 64/640"),
        ("tp_k_head_num", 4, "keys of 4 x 64 in a pool"),
    ],
)
def test_a_layer_is_refused_by_name(sglang, name, value, message):
    runner = Runner(sglang, case := case_of(DECODES))
    setattr(runner.layer, name, value)
    with pytest.raises(ValueError, match=f"{message}.*choose another --attention-backend"):
        runner.run(case, "DECODE")


def test_other_keywords_and_steps_are_refused_by_name(sglang, calls):
    runner = Runner(sglang, case := case_of(MIXED))
    batch, tokens = runner.step(case, "EXTEND")
    runner.backend.init_forward_metadata(batch)
    for name in ("score_mod", "rel_bias", "topk_indices", "q_rope", "return_lse"):
        with pytest.raises(ValueError, match=f"passes {name} to"):
            runner.attend(batch, tokens, **{name: torch.ones(2)})
    with pytest.raises(ValueError, match="EXTEND steps in a graph"):
        runner.backend.init_forward_metadata_in_graph(batch)
    for name, fields in {
        "mha_return_lse": {"mha_return_lse": True},
        "bidir_prefix": {"bidir_blocks": [(1, 2)]},
    }.items():
        with pytest.raises(ValueError, match=name):
            runner.run(case, **fields)
    with pytest.raises(ValueError, match="DLLM_EXTEND steps"):
        runner.run(case, "DLLM_EXTEND")
    assert not calls
    runner.backend.init_forward_metadata(batch := runner.step(case, "EXTEND")[0])
    check(case, runner.attend(batch, tokens, score_mod=None, return_lse=False))
