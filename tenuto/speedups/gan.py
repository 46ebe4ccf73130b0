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

    def take_step(self, batch: Any, step: int) -> Metrics:
        if self.graphs:
            if metrics := self.graphs.step(batch, step):
                return metrics
            self.graphs = None
        return super().take_step(batch, step)

    def release_graphs(self) -> None:
        """Free the memory that CUDA graphs hold. They are captured again when they are next needed."""
        if self.graphs:
            self.graphs.release()
