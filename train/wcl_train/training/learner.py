"""The networks, their optimiser, and one training step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast import cached_backward
from wcl_fast.profiling import nvtx_range
from wcl_train.data.pipeline import Batch
from wcl_train.recipe import TIMM, Recipe
from wcl_train.support.world import World
from wcl_train.training.methods import compute_losses
from wcl_train.training.models import Network, build_networks, restore
from wcl_train.training.optim import build_optimizer


def amp_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    if recipe.amp == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(recipe.amp)


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    dtype = amp_dtype(recipe, device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@dataclass(frozen=True)
class Step:
    """What a step computed. It stays on the device."""

    losses: dict[str, Tensor]
    outputs: list[Tensor]  # of each network


class Learner:
    def __init__(self, recipe: Recipe, classes: int, world: World, state: dict[str, Any] | None = None) -> None:
        self.recipe, self.world = recipe, world
        self.networks = build_networks(recipe, classes, world.device, fresh=state is None)
        self.parallel = [world.parallel(_synchronised(network, recipe, world)) for network in self.networks.values()]
        self.optimizer = build_optimizer(recipe, self.networks, world.device)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=amp_dtype(recipe, world.device) == torch.float16)
        if state is not None:
            restore(self.networks, state["networks"])
            # The groups' settings come from the recipe and this device, not from the one that saved.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict({"state": state["optimizer"], "param_groups": groups})
            for parameter, buffers in self.optimizer.state.items():
                for name, value in buffers.items():
                    if value is not None and value.shape == parameter.shape:  # fused steps need equal strides
                        buffers[name] = torch.empty_like(parameter).copy_(value)
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])

    def state(self) -> dict[str, Any]:
        return {
            "networks": {name: network.state_dict() for name, network in self.networks.items()},
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def is_finite(self) -> bool:
        tensors = [value for network in self.networks.values() for value in network.state_dict().values()]
        return bool(torch.stack([value.isfinite().all() for value in tensors]).all())

    def step(self, batch: Batch, rates: tuple[float, float]) -> Step:
        """Update the networks on one batch."""
        result = Step({}, [])
        passes = 1 if self.recipe.stack_views or self.recipe.method == "supervised" else 2  # through each network
        inputs = batch.views.chunk(passes)

        def objective(*outputs: Tensor) -> Tensor:
            with nvtx_range("loss"):
                losses = compute_losses(self.recipe, outputs, batch, self.world.size)
                result.losses.update({name: loss.detach() for name, loss in losses.items()})
                result.outputs[:] = [output.detach() for output in outputs]
                # Neither of the two losses sends a gradient to the other's encoder, so one backward serves both.
                return self.scaler.scale(torch.stack(list(losses.values())).sum())

        def cached_objective(*parts: Tensor) -> Tensor:
            return objective(*(torch.cat(parts[start : start + passes]) for start in range(0, len(parts), passes)))

        if self.recipe.micro_batch:
            with nvtx_range("encoders"), autocast(self.recipe, self.world.device):
                calls = [(network, images) for network in self.parallel for images in inputs]
                cached_backward(cached_objective, calls, micro_batch=self.recipe.micro_batch)
        else:
            with autocast(self.recipe, self.world.device):
                with nvtx_range("encoders"):
                    outputs = [network(*inputs) for network in self.parallel]
                total = objective(*outputs)
            with nvtx_range("backward"):
                total.backward()

        with nvtx_range("optimizer"):
            for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return result


def _synchronised(network: Network, recipe: Recipe, world: World) -> nn.Module:
    """On several GPUs, replace the network's batch norms in place by ones that see every rank."""
    if world.size == 1 or world.device.type != "cuda":
        return network
    if recipe.model.startswith(TIMM):
        from timm.layers import convert_sync_batchnorm  # PyTorch's would drop the activations inside timm's norms

        return convert_sync_batchnorm(network).train()
    return nn.SyncBatchNorm.convert_sync_batchnorm(network).train()
