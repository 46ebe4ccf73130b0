"""The GAN that `tenuto train` uses: with our CPU convolutions and, if asked for, torch.compile and CUDA graphs."""

from typing import Any

from tenuto.gan.optimizer import Metrics
from tenuto.gan.recovery import RetryingGAN
from tenuto.runtime.devices import check_compiler
from tenuto.runtime.messages import warn
from tenuto.speedups.cpu_conv import use_cpu_convolutions
from tenuto.speedups.cuda_graphs import Graphs


class FastGAN(RetryingGAN):
    graphs: Graphs | None = None

    def speed_up(self) -> None:
        use_cpu_convolutions(self.networks)
        use_cpu_convolutions(self.eval_generator)
        if self.config.cuda_graphs and self.device.type == "cuda" and self.ranks.world_size == 1:
            self.graphs = Graphs(self)
        elif self.config.cuda_graphs:
            warn("train.cuda_graphs is ignored, since it needs one process on one CUDA GPU.")
        if self.config.compile:
            check_compiler(self.device)
            self.task.compile_networks()
            for discriminator in self.discriminators.values():
                discriminator.compile()

    def __call__(self, batch: Any, step: int, lr: float) -> Metrics:
        """Train on one batch, and update the EMA. `step` is the number of steps taken before."""
        self.set_lr(lr)
        if not (metrics := self.graphs.step(batch, step) if self.graphs else None):
            self.graphs = None
            metrics = self.take_step(batch, step)
        self.update_ema(step)
        return metrics

    def release_graphs(self) -> None:
        """Free the memory that CUDA graphs hold. They are captured again when they are next needed."""
        if self.graphs:
            self.graphs.release()
