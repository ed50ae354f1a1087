"""Trains with Accelerate and with Trainer, saving halfway, and then resumes from there.

Its arguments are a directory for the results, and "xla", "spmd" or "host".
"""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.modeling_outputs import CausalLMOutputWithPast

import toy


class Model(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, seed):
        super().__init__(PretrainedConfig())
        self.net = toy.Net(seed)

    def forward(self, input_ids):
        logits = self.net(input_ids)
        return CausalLMOutputWithPast(loss=toy.loss_of(logits, input_ids), logits=logits)


def with_accelerate(directory, mode, resume):
    accelerator = Accelerator(cpu=mode == "host")
    net = toy.Net(seed=int(resume))
    loader = accelerator.prepare(DataLoader(toy.TOKENS, 8 // accelerator.num_processes))
    if mode != "host":
        loader.dataset = loader.dataloader.dataset
    if mode == "spmd":
        net, shard = toy.from_manual("Accelerate on FSDPv2")["shard"](net)
    net, optimizer = accelerator.prepare(net, toy.sgd(net))
    if resume:
        accelerator.load_state(directory)
    for step in range(toy.SAVED_AT * resume, toy.STEPS):
        if step == toy.SAVED_AT and not resume:
            accelerator.save_state(directory, safe_serialization=False)
            accelerator.wait_for_everyone()
        for tokens in loader:
            tokens = shard(tokens) if mode == "spmd" else tokens
            optimizer.zero_grad()
            accelerator.backward(toy.loss_of(net(tokens), tokens))
            optimizer.step()
    return toy.flat(net.state_dict())


def with_trainer(directory, mode, resume, fsdp):
    arguments = TrainingArguments(
        directory,
        use_cpu=mode == "host",
        per_device_train_batch_size=8 if mode == "spmd" else 4,
        max_steps=toy.STEPS,
        save_steps=toy.SAVED_AT,
        optim="adamw_torch",
        learning_rate=toy.RATE,
        adam_epsilon=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=0 if fsdp == {"xla": True} else toy.MAX_NORM,
        fsdp="full_shard" if fsdp else "",
        fsdp_config=dict(fsdp),
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row} for row in toy.TOKENS]
    trainer = Trainer(Model(seed=int(resume)), arguments, train_dataset=rows)
    if fsdp == {"xla": True}:
        callback = toy.from_manual("Trainer with XLA FSDP")["ShardedGradients"]
        trainer.add_callback(callback(trainer, toy.MAX_NORM))
    if mode == "spmd":
        hook = toy.from_manual("Trainer on FSDPv2")["unwrap_names"]
        trainer.model.register_load_state_dict_pre_hook(hook)
    trainer.train(resume and f"{directory}/checkpoint-{toy.SAVED_AT}")
    if fsdp != {"xla": True}:
        return toy.flat(trainer.model.state_dict())
    trainer.save_model(f"{directory}/{resume}")
    trainer.accelerator.wait_for_everyone()
    return toy.flat(safetensors.torch.load_file(f"{directory}/{resume}/model.safetensors"))


def evaluate():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(torch.arange(11), batch_size=2))
    return toy.from_manual("Metrics on XLA")["predict"](accelerator, lambda batch: batch, loader)


def main():
    directory, mode = Path(sys.argv[1]), sys.argv[2]
    shardings = {
        "host": {"trainer": {}},
        "xla": {"trainer": {}, "trainer with FSDP": {"xla": True}},
        "spmd": {"trainer": {"xla": True, "xla_fsdp_v2": True}},
    }
    results = {}
    for resume in (False, True):
        results["accelerate", resume] = with_accelerate(directory / "accelerate", mode, resume)
    if mode == "xla":
        results["samples"] = evaluate()
    for name, fsdp in shardings[mode].items():
        for resume in (False, True):
            results[name, resume] = with_trainer(str(directory / name), mode, resume, fsdp)
    if mode == "host":
        results["backend"] = type(
            torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        ).__module__
    torch.save(results, directory / f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main()
