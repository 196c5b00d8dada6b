"""Stream text from a transformers model that runs on pagefold."""

import argparse
import importlib.util
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefold._contract.formats import BY_DTYPE
from pagefold._core.sides import codings_of
from pagefold._tools.bench import machine
from pagefold._tools.bench.workload import KV_DTYPES

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FORMATS = {coding.name: dtype for dtype, coding in BY_DTYPE.items()} | KV_DTYPES  # torch's names, and `bench`'s
_FORMAT_CHOICES = f"one of {', '.join(_FORMATS)}, or two of them as K/V"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="several prompts run as one batch")
    add("--model", default=_DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="for each prompt (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="auto is the model's own")
    add("--cache-format", type=str.lower, metavar="FORMAT", help=f"{_FORMAT_CHOICES} (default: the model's dtype)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, takes the likeliest token")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    cache_format = None if arguments.cache_format is None else _cache_format(arguments.cache_format)
    device = machine.choose_device(arguments.device)
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("transformers is not installed: pip install 'pagefold[transformers]'")
    import transformers

    from pagefold.engines.transformers import enable
    from pagefold.engines.transformers._forward import watch_plans

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = _load(transformers.AutoConfig, arguments.model)
    tokenizer = _load(transformers.AutoTokenizer, arguments.model)
    prompts = [_encode(tokenizer, prompt) for prompt in arguments.prompts]
    new_tokens = _fit_context(config.get_text_config(), max(map(len, prompts)), arguments.max_new_tokens)
    model = _load(transformers.AutoModelForCausalLM, arguments.model, dtype=arguments.dtype, use_kernels=False)
    enable(model.to(device), cache_format=cache_format)

    kernels: dict[str, None] = {}  # in order of first use
    watch_plans(model, lambda plan: kernels.setdefault(plan.explain().partition("\n")[0]))
    stops = model.generation_config.eos_token_id
    stops = [
        stop for stop in (*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id) if stop is not None
    ]
    sampling = (
        {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
    )
    if arguments.seed is None:
        torch.seed()
    else:
        torch.manual_seed(arguments.seed)
    printer = _Printer(tokenizer, arguments.prompts, stops)
    with torch.inference_mode():
        model.generate(
            **_left_padded(prompts, device),
            **sampling,
            num_beams=1,
            max_new_tokens=new_tokens,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            streamer=printer,
        )

    start, first, last = printer.times[0], printer.times[1], printer.times[-1]
    _report("prefill", sum(map(len, prompts)), first - start)
    if decoded := sum(len(answer) - 1 for answer in printer.answers):  # prefill yields each answer's first token
        _report("decode", decoded, last - first)
    for kernel in kernels:
        print(f"kernel:  {kernel}", file=sys.stderr)
    return 0


def _check_options(arguments: argparse.Namespace) -> None:
    for number, prompt in enumerate(arguments.prompts, 1):
        if not prompt.strip():
            raise ValueError(f"prompt {number} is empty: pass some text")
        if any("\ud800" <= character <= "\udfff" for character in prompt):  # how Python keeps undecodable bytes
            raise ValueError(f"prompt {number} is not valid {sys.getfilesystemencoding()}: convert it, as with iconv")
    if arguments.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens {arguments.max_new_tokens}: pass at least 1")
    if not (arguments.temperature == 0 or 1e-6 <= arguments.temperature < math.inf):
        raise ValueError(f"--temperature {arguments.temperature}: pass 0, or a finite number from 1e-6 up")
    if arguments.seed is not None and not 0 <= arguments.seed < 2**64:
        raise ValueError(f"--seed {arguments.seed}: pass a number from 0 to 2**64 - 1")


def _cache_format(name: str) -> Any:
    sides = [_FORMATS.get(side) for side in name.split("/")]
    if None in sides or len(sides) > 2:
        raise ValueError(f"--cache-format {name}: pass {_FORMAT_CHOICES}")
    codings_of(pair := (sides[0], sides[-1]), "--cache-format")  # before the model is loaded
    return pair


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"--model {name} cannot be loaded: pass the Hugging Face name or the folder of a causal language model "
            f"and its tokenizer ({reason})"
        ) from error


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False)
    if not tokens:
        raise ValueError(f"the model's tokenizer makes no tokens of {prompt!r}: pass other text, or another --model")
    return tokens


def _fit_context(config: Any, longest: int, wanted: int) -> int:
    """How many of the `wanted` new tokens the model has positions for."""
    context = getattr(config, "max_position_embeddings", None) or longest + wanted
    if longest >= context:
        raise ValueError(f"a prompt has {longest} tokens but the model's context holds {context}: shorten it")
    if longest + wanted > context:
        print(f"the model's context of {context} leaves room for {context - longest} new tokens", file=sys.stderr)
    return min(wanted, context - longest)


def _left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, prompts))
    columns = {"input_ids": prompts, "attention_mask": [[1] * len(prompt) for prompt in prompts]}
    return {
        name: torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        for name, rows in columns.items()
    }


def _report(phase: str, tokens: int, seconds: float) -> None:
    print(f"{phase + ':':8} {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s", file=sys.stderr)


class _Printer:
    """A transformers streamer for a batch. Answers print in order, each live once those before it have ended."""

    def __init__(self, tokenizer: Any, prompts: Sequence[str], stops: Sequence[int]) -> None:
        self.answers: list[list[int]] = [[] for _ in prompts]
        self.times: list[float] = []  # of the start, then of each step's end
        self._tokenizer, self._prompts, self._stops = tokenizer, prompts, stops
        self._current = 0  # the answer being printed
        self._printed = 0  # its characters so far

    def put(self, tokens: Tensor) -> None:
        """Takes the prompts first, then one token of each row at a time."""
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            self._print_heading()
            return
        for answer, token in zip(self.answers, tokens.tolist(), strict=True):
            if not self._ended(answer):
                answer.append(token)
        self._print(final=False)

    def end(self) -> None:
        self._print(final=True)

    def _ended(self, answer: list[int]) -> bool:
        return bool(answer) and answer[-1] in self._stops

    def _print(self, final: bool) -> None:
        while self._current < len(self.answers):
            answer = self.answers[self._current]
            whole = final or self._ended(answer)
            text = self._tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            if not whole:
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character whose other bytes are still to come
            print(text[self._printed :], end="\n" if whole else "", flush=True)
            if not whole:
                self._printed = max(self._printed, len(text))
                return
            self._current, self._printed = self._current + 1, 0
            self._print_heading()

    def _print_heading(self) -> None:
        if len(self._prompts) > 1 and self._current < len(self._prompts):
            gap = "\n" if self._current else ""
            print(f"{gap}==> {self._prompts[self._current]} <==", flush=True)
