"""A `Trainer` for the CLIP and SigLIP models of transformers, whose negatives come from all ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import cached_loss
from wcl_fast.losses.towers import clip_loss, siglip_loss

try:
    from accelerate.data_loader import DataLoaderDispatcher
    from accelerate.utils import gather_object
    from transformers import CLIPModel, Siglip2Model, SiglipModel, Trainer, VisionTextDualEncoderModel
except ImportError as error:
    raise ImportError(f'{__name__} needs transformers ({error}). Run: pip install "transformers[torch]"') from error

__all__ = ["ContrastiveTrainer"]

_SIGLIP_MODELS = (SiglipModel, Siglip2Model)
_MODELS = (CLIPModel, *_SIGLIP_MODELS, VisionTextDualEncoderModel)
_MASK = "wcl_fast_mask"  # the entry of a batch that marks its real rows


class ContrastiveTrainer(Trainer):
    """Trains on the model's own loss over the rows of all ranks, so a step is that of one process on the whole batch.

    It serves `CLIPModel`, `SiglipModel`, `Siglip2Model` and `VisionTextDualEncoderModel`, also with PEFT's adapters.
    Batches need no `return_loss`. Its predictions are `(image_embeds, text_embeds)`.

    Args:
        micro_batch: The most rows in one forward pass, by `cached_loss`. None runs a rank's batch at once.
        *arguments: Those of `Trainer`.
        **keywords: Those of `Trainer` too.
    """

    def __init__(self, *arguments: Any, micro_batch: int | None = None, **keywords: Any) -> None:
        if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 1):
            raise ValueError(f"micro_batch must be None or a positive integer, got {micro_batch!r}")
        super().__init__(*arguments, **keywords)
        self.micro_batch = micro_batch
        self.model_accepts_loss_kwargs = False  # so that gradient accumulation divides the loss
        for refusal in gather_object([self._refusal()]):
            if refusal is not None:
                raise refusal

    def _bare_model(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model  # from PEFT's wrapper

    def _refusal(self) -> Exception | None:
        kind, state = type(self._bare_model()), self.accelerator.state
        if not any(issubclass(kind, served) and kind.forward is served.forward for served in _MODELS):
            names = ", ".join(served.__name__ for served in _MODELS)
            return TypeError(f"model must be one of {names}, or a subclass that keeps its forward, got {kind.__name__}")
        mesh = self.accelerator.parallelism_config
        shards = "it reads the logit scale outside the model, and needs a whole model and other rows on each rank"
        own_loss = "it computes the model's contrastive loss itself"
        for setting, is_set, reason in (
            ("compute_loss_func", self.compute_loss_func is not None, own_loss),
            ("label_smoothing_factor", self.args.label_smoothing_factor, own_loss),
            ("FSDP", self.is_fsdp_enabled, shards),
            ("DeepSpeed's stage 3", self.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3, shards),
            ("parallelism_config", mesh is not None and mesh.total_size > mesh.dp_replicate_size, shards),
            ("XLA", state.distributed_type == "XLA", "it gathers the ranks with torch.distributed"),
        ):
            if is_set:
                return ValueError(f"ContrastiveTrainer does not support {setting}: {reason}")
        return None

    def compute_loss(
        self, model: nn.Module, inputs: Mapping[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This rank's share of the loss. The mean over the ranks is the whole batch's loss."""
        batch = {**inputs, "return_loss": False}
        keywords = {"mask": batch.pop(_MASK, None), "gather_distributed": True}
        bare, towers = self._bare_model(), _Towers(model)
        outputs: dict[str, Tensor] = {}

        def loss_of(image: Tensor, text: Tensor) -> Tensor:
            outputs.update(image_embeds=image, text_embeds=text)
            with self.accelerator.autocast():  # Accelerate puts only the model's forward under it
                if isinstance(bare, _SIGLIP_MODELS):
                    return siglip_loss(image, text, bare.logit_scale.exp(), bare.logit_bias, **keywords)
                return clip_loss(image, text, bare.logit_scale.exp(), **keywords)

        if self.micro_batch is None:
            loss = loss_of(*towers(**batch))
        else:
            loss = cached_loss(loss_of, [(towers, batch)], micro_batch=self.micro_batch)
        return (loss, outputs) if return_outputs else loss

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        """Each batch is marked as it is drawn, since gradient accumulation draws several before it runs the first."""
        return super().get_batch_samples(map(self._with_mask, epoch_iterator), *arguments, **keywords)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Any, Any]:
        """The whole batch's loss, this rank's embeddings, and its entries under `label_names`."""
        batch = self._prepare_inputs(self._with_mask(inputs))
        with torch.no_grad(), self.compute_loss_context_manager():
            share, outputs = self.compute_loss(model, batch, return_outputs=True)
        loss = self.accelerator.reduce(share, "mean")  # evaluation would misweigh the shares of uneven ranks
        if prediction_loss_only:
            return loss, None, None
        embeddings = tuple(x for name, x in outputs.items() if name not in (ignore_keys or ()))
        labels = tuple(batch[name] for name in self.label_names if name in batch)
        return loss, embeddings, labels[0] if len(labels) == 1 else labels

    def _with_mask(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Accelerate fills the ranks' last batch with copies of the first samples, which must not become negatives."""
        state, ranks = self.accelerator.gradient_state, self.accelerator.num_processes
        if ranks == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch
        loader, rows = state.active_dataloader, len(batch["input_ids"])
        places = self.accelerator.process_index * rows + torch.arange(rows)
        is_full = isinstance(loader, DataLoaderDispatcher) or ranks * rows == loader.total_batch_size
        return {**batch, _MASK: places < state.remainder if is_full else torch.ones(rows, dtype=torch.bool)}


class _Towers(nn.Module):
    """Keeps only a model's two embeddings. The cache would otherwise hold every token's state for the whole batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **batch: Any) -> tuple[Tensor, Tensor]:
        outputs = self.model(**batch | {"return_dict": True})
        return outputs["image_embeds"], outputs["text_embeds"]
