"""Running out of memory: a dry run finds that out early, and a step that does is taken again with a smaller plan."""

from typing import Any

from torch import Tensor

from tenuto.gan.optimizer import Metrics
from tenuto.gan.state import GAN
from tenuto.gan.step import train_step
from tenuto.runtime.devices import is_out_of_memory
from tenuto.runtime.distributed import SINGLE_PROCESS
from tenuto.runtime.messages import IncompleteStepError, RunError, warn

MEMORY_ADVICE = "Stop whatever else is using it, or lower data.segment or data.max_seconds, and repeat the command."


class RetryingGAN(GAN):
    def take_step(self, batch: Any, step: int) -> Metrics:
        """`train_step`. Whenever memory runs out, what is left of it is repeated with a plan that needs less."""
        inputs, phase, buffers = self.prepare(batch, step), self.phase, self._copy_buffers()
        metrics: Metrics = {}
        while True:
            try:
                return train_step(self, inputs, phase, metrics)
            except (RuntimeError, MemoryError) as error:  # leaving this block frees the tensors that it holds
                if not is_out_of_memory(error):
                    raise
                cause = str(error).partition("\n")[0][:200] or "out of memory"
            if any(optimizer.is_updating for optimizer in self.optimizers):
                raise IncompleteStepError(f"Memory ran out while updating the weights. {MEMORY_ADVICE}")
            for optimizer in self.optimizers:
                optimizer.discard_gradients()
            if metrics:  # the discriminators' update is complete, and must not be applied twice
                phase = phase._replace(train_discriminators=False)
            else:
                self._restore(buffers)
            if not (smaller := self.plan.smaller(self.task.batch_size(batch))):
                kind = IncompleteStepError if metrics else RunError
                raise kind(f"Memory ran out even for one clip at a time. {MEMORY_ADVICE} PyTorch said: {cause}")
            self.plan = smaller
            warn(f"memory ran out in step {step + 1:,}, which is taken again with {smaller}.")

    def dry_run(self, batch: Any) -> None:
        """Take a step on this batch without changing any weight."""
        scale, ranks, buffers = self.scaler.state_dict(), self.ranks, self._copy_buffers()
        self.ranks = SINGLE_PROCESS  # other ranks may have fewer batches to try, so nothing is exchanged
        for optimizer in self.optimizers:
            optimizer.enabled = False
        self.take_step(batch, 0)
        self.ranks = ranks
        for optimizer in self.optimizers:
            optimizer.enabled = True
        self.scaler.load_state_dict(scale)
        self._restore(buffers)

    def _copy_buffers(self) -> dict[str, Tensor]:
        """What a forward pass changes: the state of spectral norm and of batch norm."""
        return {name: self.networks.get_buffer(name).clone() for name in self.stored_buffers}

    def _restore(self, buffers: dict[str, Tensor]) -> None:
        for name, value in buffers.items():
            self.networks.get_buffer(name).copy_(value)
