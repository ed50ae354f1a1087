"""Keeps a share of GPT-2's parameters on each rank, and gathers them for a forward pass.

    xla-coll run -n 4 examples/gpt2_gather.py

One coalesced all-gather rebuilds all the parameters, in the same graph as the model. The script
fails unless the logits are those of the unsharded model. `--tiny` needs no download.
Needs the `transformers` package.
"""

import argparse

import torch
import torch.distributed as dist
import torch_xla
from torch import Tensor
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import xla_coll  # noqa: F401  (registers the backend and the ops)

MODEL = "openai-community/gpt2"
PROMPT = "The quick brown fox jumps over the"


def load(tiny: bool) -> tuple[GPT2LMHeadModel, Tensor]:
    if tiny:
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=255, n_embd=18, n_layer=2, n_head=2))
        tokens = list(PROMPT.encode())
    else:
        model = GPT2LMHeadModel.from_pretrained(MODEL)
        tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    return model.eval(), torch.tensor([tokens])


def shard_of(weight: Tensor) -> Tensor:
    """This rank's rows of `weight`, after padding it so that all ranks have as many."""
    ranks = dist.get_world_size()
    padding = weight.new_zeros(-len(weight) % ranks, *weight.shape[1:])
    return torch.cat([weight, padding]).chunk(ranks)[dist.get_rank()]


def gather_and_run(model: GPT2LMHeadModel, shards: dict[str, Tensor], tokens: Tensor) -> Tensor:
    ranks = dist.get_world_size()
    padded = {name: s.new_empty(ranks * len(s), *s.shape[1:]) for name, s in shards.items()}
    torch.ops.xla_coll.all_gather_coalesced_out(list(padded.values()), list(shards.values()))
    weights = {name: padded[name][: len(meta)] for name, meta in model.named_parameters()}
    logits: Tensor = torch.func.functional_call(model, weights, tokens).logits
    return logits


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help=f"a random model in place of {MODEL}")
    args = parser.parse_args()

    dist.init_process_group("xla_coll")
    device = torch_xla.device()
    model, tokens = load(args.tiny)
    expected = model(tokens).logits

    shards = {name: shard_of(weight).to(device) for name, weight in model.named_parameters()}
    model.to("meta").tie_weights()  # From here on, the shards are all that this rank has.
    logits = gather_and_run(model, shards, tokens.to(device)).cpu()

    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
    if dist.get_rank() == 0:
        held = sum(shard.numel() for shard in shards.values())
        print(f"Each rank holds {held:,} of {model.num_parameters():,} parameters.")
        print(f"The logits match: they differ by at most {(logits - expected).abs().max():.1e}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
