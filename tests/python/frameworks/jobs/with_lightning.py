"""Trains with Lightning's Trainer and with Fabric, saving halfway, and then resumes from there."""

import os
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import toy
from xla_coll.lightning import Accelerator

DIRECTORY = Path(sys.argv[1])


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.net = toy.Net(seed)

    def training_step(self, tokens):
        assert (self.trainer.world_size, tokens.device.type) == (2, "xla")
        return toy.loss_of(self.net(tokens), tokens)

    def configure_optimizers(self):
        return toy.sgd(self)


def with_trainer(resume):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(DIRECTORY, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator=Accelerator(),
        devices=2,
        max_epochs=toy.STEPS,
        callbacks=[saver],
        logger=False,
        default_root_dir=DIRECTORY,
    )
    lightning.Trainer(accelerator=Accelerator(), devices=3, logger=False)  # made, but not launched
    checkpoint = DIRECTORY / f"step={toy.SAVED_AT}.ckpt" if resume else None
    trainer.fit(module := Module(int(resume)), DataLoader(toy.TOKENS, 4), ckpt_path=checkpoint)
    return toy.flat(module.state_dict())


def train(fabric, resume):
    assert fabric.world_size == 2
    net = toy.Net(int(resume))
    net, optimizer = fabric.setup(net, toy.sgd(net))
    loader = fabric.setup_dataloaders(DataLoader(toy.TOKENS, 4))
    state = {"net": net, "optimizer": optimizer}
    if resume:
        fabric.load(DIRECTORY / "fabric.ckpt", state)
    for step in range(toy.SAVED_AT * resume, toy.STEPS):
        if step == toy.SAVED_AT and not resume:
            fabric.save(DIRECTORY / "fabric.ckpt", state)
        for tokens in loader:
            optimizer.zero_grad()
            fabric.backward(toy.loss_of(net(tokens), tokens))
            optimizer.step()
    return toy.flat(net.state_dict()).tolist()


def with_fabric(resume):
    fabric = lightning.Fabric(accelerator=Accelerator(), devices=2)
    lightning.Fabric(accelerator=Accelerator(), devices=3)  # which must not change that number
    return torch.tensor(fabric.launch(train, resume))


def check_refusals():
    with pytest.raises(ValueError, match=r"devices is \[1\], but must be"):
        lightning.Fabric(accelerator=Accelerator(), devices=[1])
    refusal = pytest.raises(RuntimeError, match="starts its own ranks")
    with mock.patch.dict(os.environ, WORLD_SIZE="2"), refusal:
        Accelerator()


check_refusals()
results = {"manual": toy.from_manual("Lightning")["world_size"]}
for resume in (False, True):
    results["trainer", resume], results["fabric", resume] = (
        with_trainer(resume),
        with_fabric(resume),
    )
torch.save(results, DIRECTORY / "rank0.pt")
