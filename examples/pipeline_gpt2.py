"""Fine-tunes GPT-2 as two pipeline stages under 1F1B, beside the unsplit model.

On one host, with a small random model that needs no download:

    xla-coll run -n 2 examples/pipeline_gpt2.py --tiny

With distilgpt2 over two hosts, where NODE is 0 on the host named FIRST and 1 on the other:

    torchrun --nnodes 2 --node-rank NODE --master-addr FIRST examples/pipeline_gpt2.py

The last rank also trains the unsplit model in plain PyTorch, and fails if the two losses part.
Needs the `transformers` package.
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch_xla
from torch import nn
from torch.distributed.pipelining import Schedule1F1B
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from xla_coll.pipelining import PipelineStage

MODEL = "distilbert/distilgpt2"
TEXT = "\n".join(topics.values())  # Python's own language reference.


class Front(nn.Module):
    """The embeddings and all blocks but one. The head costs about as much as five blocks."""

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.vocabulary = model.transformer.wte
        self.positions = model.transformer.wpe
        self.blocks = model.transformer.h[:-1]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        hidden: torch.Tensor = self.vocabulary(tokens) + self.positions(places)
        for block in self.blocks:
            hidden = block(hidden)[0]
        return hidden


class Back(nn.Module):
    """The last block and the head, whose weight is the same as the token embedding's."""

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.block = model.transformer.h[-1]
        self.norm = model.transformer.ln_f
        self.vocabulary = model.lm_head

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.vocabulary(self.norm(self.block(hidden)[0]))
        return logits


def load(tiny: bool, count: int) -> tuple[GPT2LMHeadModel, torch.Tensor]:
    """The model and `count` tokens. Dropout is off, so that two runs can be compared."""
    if tiny:
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2))
        tokens = list(TEXT.encode())
    else:
        model = GPT2LMHeadModel.from_pretrained(MODEL)
        tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, verbose=False).input_ids
    return model.eval(), torch.tensor(tokens)[torch.arange(count) % len(tokens)]


def next_token_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def train_unsplit(model: GPT2LMHeadModel, batches: torch.Tensor, lr: float) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    curve = []
    for batch in batches:
        optimizer.zero_grad()
        loss = next_token_loss(model(batch[:, :-1]).logits, batch[:, 1:])
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def train_pipeline(
    model: GPT2LMHeadModel, batches: torch.Tensor, lr: float, microbatches: int
) -> list[float]:
    """Returns the loss curve on the last stage."""
    device, rank = torch_xla.device(), dist.get_rank()
    part = copy.deepcopy(Front(model) if rank == 0 else Back(model)).to(device)
    stage = PipelineStage(part, rank, 2, device)
    stage.share_weights([{0: "vocabulary.weight", 1: "vocabulary.weight"}])
    schedule = Schedule1F1B(stage, microbatches, next_token_loss)
    # Capturable keeps the step count on the device, so every step is the same graph.
    optimizer = torch.optim.AdamW(part.parameters(), lr, capturable=True)
    curve = []
    for batch in batches:
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        if stage.is_first:
            schedule.step(batch[:, :-1].to(device))
        else:
            schedule.step(target=batch[:, 1:].to(device), losses=losses)
        optimizer.step()
        torch_xla.sync()
        if stage.is_last:
            curve.append(torch.stack(losses).mean().item())
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help=f"a random model in place of {MODEL}")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--microbatches", type=int, default=4, help="each of two sequences")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    dist.init_process_group("xla_coll")
    if dist.get_world_size() != 2:
        parser.error("needs two ranks")
    shape = (args.steps, 2 * args.microbatches, args.length + 1)
    model, tokens = load(args.tiny, math.prod(shape))
    curve = train_pipeline(model, tokens.view(shape), args.lr, args.microbatches)
    dist.destroy_process_group()

    if curve:
        reference = train_unsplit(model, tokens.view(shape), args.lr)
        print("step  pipeline   unsplit")
        for step, (ours, theirs) in enumerate(zip(curve, reference, strict=True)):
            print(f"{step:4}  {ours:8.5f}  {theirs:8.5f}")
        torch.testing.assert_close(curve, reference, rtol=1e-3, atol=0)
        print("The loss curves match.")


if __name__ == "__main__":
    main()
