"""For the fuzzer: what a program may do to tensors and plans between calls. The planned step's bits stay."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.cases import assert_same_bits, make_case, random_step

import pagefold as pf


class Program:
    """Each method is one change. `step` keeps the batch as it was planned, and `given` is what the plan saw."""

    def __init__(self, trial):
        self.rng, self.small = trial.rng, trial.small
        arguments = random_step(trial.seed, 20 if trial.small else 300, cached_drafts=trial.seed % 7 == 6)
        arguments |= {"index_dtype": trial.index_dtype, "page_size": trial.model.choice([None, 1, 16, 16])}
        trial.notes.append(str(arguments))
        case = make_case(device=trial.device, heads=(4, 2), poison=1.0, **arguments)
        self.step = replace(case, q=case.q.nan_to_num(), cache=pf.Cache(case.cache.k.clone(), case.cache.v.clone()))
        self.options = {"invariant": trial.model.random() < 0.2}
        self.plan = None
        self.plan_again()
        self.expected = self.step.run(self.plan)
        self.step.check(self.expected)

    def assert_right(self):
        assert_same_bits(self.step.run(self.plan), self.expected)

    def plan_again(self):
        self.given = copy.deepcopy(self.step.batch)
        self.plan = replace(self.step, batch=self.given).plan(reuse=self.plan, **self.options)

    def index_tensor(self):
        tensors = {name: value for name, value in vars(self.given).items() if torch.is_tensor(value)}
        return self.rng.choice([*tensors.items()])

    def overwrite_the_batch(self):
        tensor = self.index_tensor()[1]
        tensor.logical_not_() if tensor.dtype == torch.bool else tensor.random_(-9, 99)
        self.given = copy.deepcopy(self.step.batch)

    def resize_the_batch(self):
        self.given.seq_lens.resize_(len(self.given.seq_lens) + self.rng.choice([-1, 1]))
        self.refuse_the_batch("seq_lens")

    def free_the_batch(self):
        name, tensor = self.index_tensor()
        if tensor.numel():
            tensor.untyped_storage().resize_(0)
            self.refuse_the_batch(name)

    def refuse_the_batch(self, name):
        with pytest.raises(ValueError, match=name):
            pf.plan(self.step.q, self.step.cache, self.given, self.step.mask, reuse=self.plan, **self.options)
        self.given = copy.deepcopy(self.step.batch)

    def offload(self):
        name, tensor = self.rng.choice([("q", self.step.q), ("k", self.step.cache.k), ("v", self.step.cache.v)])
        if tensor.numel():
            values, storage = tensor.clone(), tensor.untyped_storage()
            storage.resize_(self.rng.choice([0, tensor.nbytes - 1]))
            with pytest.raises(ValueError, match=f"{name} lies outside its storage"):
                pf.attention(self.step.q, self.step.cache, self.plan)
            storage.resize_(tensor.nbytes)
            tensor.copy_(values)

    def move_the_cache(self):
        cache = self.step.cache
        cache.k.set_(cache.k.clone())
        with pytest.raises(ValueError, match=r"^cache\.k was changed in place"):
            self.step.run(self.plan)
        self.step.cache = self.rng.choice([copy.deepcopy, lambda each: each])(pf.Cache(cache.k, cache.v))

    def copy_the_plan(self):
        plans = [self.plan, self.rng.choice([copy.copy, copy.deepcopy])(self.plan)]
        self.rng.shuffle(plans)
        self.plan, other = plans
        idle = replace(self.step.batch, seq_lens=self.step.batch.seq_lens * 0)
        replace(self.step, batch=idle).plan(reuse=other, **self.options)

    def share_the_plan(self):
        """Each thread has a stream of its own. The interpreter runs one kernel at a time."""
        is_cuda, jobs = self.step.q.is_cuda, [self.assert_right, self.assert_right, self.plan_again]
        if is_cuda:
            torch.cuda.synchronize()

        def run(job):
            with torch.cuda.stream(torch.cuda.Stream() if is_cuda else None):
                job()

        self.rng.shuffle(jobs)
        with ThreadPoolExecutor(1 if self.small else 3) as threads:
            list(threads.map(run, jobs))
        if is_cuda:
            torch.cuda.synchronize()


CHANGES = [
    Program.plan_again,
    Program.overwrite_the_batch,
    Program.resize_the_batch,
    Program.free_the_batch,
    Program.offload,
    Program.move_the_cache,
    Program.copy_the_plan,
    Program.share_the_plan,
]


def change_between_calls(trial):
    program = Program(trial)
    for change in trial.rng.choices(CHANGES, k=2 if trial.small else 8):
        trial.notes.append(change.__name__)
        change(program)
        program.assert_right()
