"""PyTorch Lightning's `Trainer`, on `nn.EmbeddingBag` and on ours."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import ssdcache.torch
from tests.support.scripts import DATA, build, loss, rows

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
LOADER = DataLoader(DATA[:8], batch_size=None)


class Model(lightning.LightningModule):
    def __init__(self, package, optimizer=torch.optim.Adagrad, fails_at=None):
        super().__init__()
        self.layers, self.lr = build(package), 0.05
        self.optimizer, self.fails_at = optimizer, fails_at

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise ZeroDivisionError
        self.log("badness", abs(self.current_epoch - 1.0), batch_size=1)
        return loss(self.layers, batch)

    def test_step(self, batch):
        self.log("loss", loss(self.layers, batch), batch_size=1)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return lightning.Trainer(max_epochs=3, **quiet, **options)


def fitted(model, **options):
    trainer(**options).fit(model, LOADER)
    return model


def mixed_precision(package):
    return fitted(Model(package, torch.optim.SGD), precision="bf16-mixed")


def loss_scaling(package):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # which overflows at first
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    model = fitted(Model(package, torch.optim.SGD), plugins=plugin, gradient_clip_val=1)
    assert scaler.get_scale() < 2**20
    return model


def clipping_with_accumulation(package):
    return fitted(Model(package), gradient_clip_val=0.3, accumulate_grad_batches=3)


def the_best_checkpoint(package):
    best = ModelCheckpoint(package.__name__, monitor="badness", save_last=True)
    fitted(Model(package), callbacks=best)
    assert "epoch=1" in best.best_model_path
    return Model.load_from_checkpoint(best.best_model_path, package=package)


def resuming_after_a_failure(package):
    last = ModelCheckpoint(package.__name__, save_last=True)
    with pytest.raises(ZeroDivisionError):
        fitted(Model(package, fails_at=13), callbacks=last)
    model = Model(package)
    trainer().fit(model, LOADER, ckpt_path=last.last_model_path)
    return model


def the_learning_rate_finder(package):
    model, own = Model(package), trainer()
    Tuner(own).lr_find(model, LOADER, num_training=30, min_lr=1e-4, max_lr=0.3)
    assert model.lr != 0.05
    own.fit(model, LOADER)
    return model


def averaging_weights(package):
    return fitted(Model(package), callbacks=StochasticWeightAveraging(0.01, 1, device="cpu"))


@pytest.mark.parametrize(
    "script",
    [
        mixed_precision,
        loss_scaling,
        clipping_with_accumulation,
        the_best_checkpoint,
        resuming_after_a_failure,
        the_learning_rate_finder,
        averaging_weights,
    ],
)
def test_the_trainer_gives_pytorchs_result(script):
    theirs, ours = (rows(script(package).layers) for package in (nn, ssdcache.torch))
    tolerance = 1e-3 if script in (mixed_precision, loss_scaling) else 1e-5
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=tolerance)
    assert (ours - rows(build(nn))).abs().max() > 20 * tolerance


class Manual(Model):
    """It goes backward inside the wrapper's call, twice, and once without averaging."""

    def __init__(self, package):
        super().__init__(package)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        for averaged in (True, False, True):
            with optimizer.toggle_model(sync_grad=averaged):
                self.manual_backward(loss(self.layers, batch))
            if averaged:
                optimizer.step()
                optimizer.zero_grad()


def on_several_ranks(kind, options):
    rank = dist.get_rank()
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no process
    loader, ends = DataLoader(DATA[4 * rank : 4 * rank + 4], batch_size=None), []
    options |= {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    for package in (nn, ssdcache.torch):
        model, last = kind(package), ModelCheckpoint(package.__name__, save_last=True)
        nn.init.constant_(model.layers[0].weight, 0.1 + rank)
        own = trainer(callbacks=last, **options)
        tested = own.test(model, loader, verbose=False)
        own.fit(model, loader)
        tested += own.test(model, loader, verbose=False)
        tested += trainer(**options).test(kind(package), loader, last.last_model_path, False)
        ends.append([tested, rows(model.layers)])
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Model, {"gradient_clip_val": 0.3, "accumulate_grad_batches": 3}), (Manual, {})],
)
def test_so_it_does_with_the_ddp_strategy(on, kind, options):
    on(2, on_several_ranks, kind, options)
