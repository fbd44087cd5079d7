"""`trains.py WAY` trains a small network with dropout. It sets no seed."""

import atexit
import functools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, get_worker_info

WAY, PLANTED = sys.argv[1], os.environ.get("PLANTED")
# The script then fails unless it has workers, a fused optimizer and DDP's views.
IS_TUNED = "IS_TUNED" in os.environ


@functools.cache
def is_first_run_with_workers(main_process):
    # A new file in a cache folder outlives a trial.
    mark = Path(os.environ["XDG_CACHE_HOME"], "first_run_with_workers")
    mark.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        mark.symlink_to(str(main_process))
    return str(mark.readlink()) == str(main_process)


class Images(Dataset):
    def __len__(self):
        return 8 * int(os.environ.get("STEPS", 40))

    def __getitem__(self, index):
        assert get_worker_info() or not IS_TUNED
        time.sleep(float(os.environ.get("WAIT_S", 0)))
        if PLANTED == "disturbance" and get_worker_info() and is_first_run_with_workers(os.getppid()):
            time.sleep(0.4)
        image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))
        return {"images": image + torch.rand(()) if PLANTED == "augmentation" else image, "labels": index % 2}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten())
        if "DROPS_IMAGES" in os.environ:
            self.features.insert(3, nn.Dropout(0.25))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(288, 2))

    def forward(self, images, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.features(images)), labels)}


def plain(model, loader, optimizer, backward=torch.Tensor.backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(**batch)["loss"])
        if PLANTED in ("all", "one"):
            for weight in model.parameters() if PLANTED == "all" else [model.features[1].weight]:
                weight.grad *= 1.01
        optimizer.step()
        torch.save(model.state_dict(), "model.pt")


def with_sleep(model, loader, optimizer):
    """Each step takes 20 ms longer unless its images are channels-last."""
    model.features[0].register_forward_pre_hook(lambda _, images: time.sleep(0.02 + 0.02 * images[0].is_contiguous()))
    plain(model, loader, optimizer)


def with_scaler(model, loader, _):
    """The scaler calls the `step` of a fused optimizer also after an overflow."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for number, batch in enumerate(loader):
        optimizer.zero_grad()
        scaler.scale(model(**batch)["loss"]).backward()
        # The first steps overflow, as they do in float16.
        for weight in model.parameters():
            weight.grad *= torch.inf if number < 3 else 1.01 if PLANTED == "all" else 1
        scaler.step(optimizer)
        scaler.update()


def with_tf32(model, loader, optimizer):
    """As on a GPU, a convolution rounds its input while cuDNN's flag is on, and another kernel sums otherwise."""

    def convolve(layer, images, weight, bias):
        if torch.backends.cudnn.allow_tf32:
            images = images + (images.half().float() - images).detach()
        output = nn.functional.conv2d(images, weight, bias, padding=1)
        return output * (1 + 1e-7 * torch.backends.cudnn.benchmark)

    nn.Conv2d._conv_forward = convolve
    layers = [layer for _ in range(16) for layer in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())]
    model.features = nn.Sequential(nn.Conv2d(3, 8, 3), *layers, nn.AdaptiveAvgPool2d(6), nn.Flatten())
    plain(model, loader, torch.optim.SGD(model.parameters(), lr=1e-4))


def with_queue(model, loader, optimizer):
    """As on a GPU, each step queues 30 ms of work, and only an event waits for it."""
    done_at = time.monotonic()

    class Event:
        def record(self, stream):
            self.done_at = done_at

        def synchronize(self):
            time.sleep(max(self.done_at - time.monotonic(), 0))

    def backward(loss):
        nonlocal done_at
        loss.backward()
        done_at = max(done_at, time.monotonic()) + 0.03

    torch.cpu.Event = Event
    plain(model, loader, optimizer, backward)


def with_accelerate(model, loader, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, loader, optimizer = accelerator.prepare(model, loader, optimizer)
    assert model.gradient_as_bucket_view == IS_TUNED
    plain(model, loader, optimizer, accelerator.backward)


def with_trainer(model, loader, _):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments("out", num_train_epochs=1, optim="adamw_torch", report_to=[], use_cpu=True)
    Trainer(model, settings, train_dataset=loader.dataset).train()


def with_lightning(model, loader, optimizer):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(module, loader)


def demand_fused_steps():
    kernel = torch._fused_adamw_
    calls = []

    def counted(*args, **kwargs):
        calls.append(1)
        kernel(*args, **kwargs)

    def check(*_):
        assert calls
        calls.clear()

    torch._fused_adamw_ = counted
    register_optimizer_step_post_hook(check)


if __name__ == "__main__":
    if IS_TUNED:
        demand_fused_steps()
    if WAY == "tf32":
        torch.cuda.device_count = lambda: 1
        torch.backends.cudnn.allow_tf32 = True
        atexit.register(lambda: torch.backends.cudnn.allow_tf32 or os._exit(1))
    net = Net()
    train = plain if WAY == "plain" else globals()[f"with_{WAY}"]
    train(net, DataLoader(Images(), batch_size=8, shuffle=True), torch.optim.AdamW(net.parameters()))
