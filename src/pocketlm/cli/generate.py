from typing import Annotated

from typer import Option

import pocketlm

from .shared import AsJson, ModelPath, Plugins, RunContext, RunDevice, Search, Stepping, Threads, print_json


def generate(
    model: ModelPath,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, Option(help="The most tokens to add.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(help="Draw from this many likeliest tokens; 0 for all.")] = 0,
    top_p: Annotated[
        float, Option(help="Draw from the likeliest tokens that make up this probability.")
    ] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the text repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End just before this string; may be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of a document.")] = False,
    threads: Threads = None,
    device: RunDevice = "auto",
    context: RunContext = None,
    stepping: Stepping = None,
    search: Search = None,
    _plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt."""
    generation = pocketlm.load(
        model, threads=threads, device=device, context=context, stepping=stepping, search=search
    ).stream(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    if as_json:
        print_json(generation.summary())
        return
    for piece in generation:
        print(prompt + piece, end="", flush=True)
        prompt = ""
    print(prompt)
