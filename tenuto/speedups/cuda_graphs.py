"""Replaying a whole step as a CUDA graph, which the host launches with one call instead of thousands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tenuto.gan.optimizer import Metrics
from tenuto.gan.state import GAN
from tenuto.gan.step import train_step
from tenuto.runtime.messages import warn

Seeds = Callable[[int], int]  # gives each micro-batch's seed

METRIC_TOLERANCE = 0.05  # a GPU's sums are not deterministic, and the second update of a step amplifies that
UPDATE_TOLERANCE = 0.3  # relative; Adam's first updates follow the gradient's sign, which rounding may flip


class Graph:
    """One captured step. It reads the batch from fixed buffers and writes its metrics to another."""

    def __init__(self, gan: GAN, batch: Any, pool: Any, stream: torch.cuda.Stream) -> None:
        self.graph, self.batch = torch.cuda.CUDAGraph(), tree_map(torch.clone, batch)
        # A capture cannot set a seed. So each forward pass gets its own generator, which is seeded before a replay.
        default = torch.cuda.default_generators[stream.device.index]
        micro_batches = len(list(gan.task.split(batch, gan.plan, torch.ones(()))))
        unused = [torch.Generator(stream.device) for _ in range(2 * micro_batches)]
        self.generators: list[tuple[int, torch.Generator]] = []
        if torch.__version__ < "2.14":  # later versions register a generator by themselves, and warn about this call
            for generator in unused:
                self.graph.register_generator_state(generator)

        def next_generator(index: int) -> None:
            self.generators.append((index, unused.pop()))
            default.graphsafe_set_state(self.generators[-1][1])

        # A failed capture leaves its stream as the current one, and the default generator's state unusable.
        # So the stream is also restored here, and the capture gets a spare state.
        original = default.graphsafe_get_state()
        default.graphsafe_set_state(torch.Generator(stream.device))
        try:
            with torch.cuda.stream(stream), torch.cuda.graph(self.graph, pool, stream):
                inputs = gan.prepare(self.batch, 0)._replace(reseed=next_generator)
                metrics = train_step(gan, inputs, gan.phase, {})
                self.names, self.values = list(metrics), torch.stack(list(metrics.values()))
        finally:
            default.graphsafe_set_state(original)

    def replay(self, batch: Any, seeds: Seeds) -> Metrics:
        for buffer, tensor in zip(tree_leaves(self.batch), tree_leaves(batch), strict=True):
            buffer.copy_(tensor)
        for index, generator in self.generators:
            generator.manual_seed(seeds(index))
        self.graph.replay()
        return dict(zip(self.names, self.values.clone(), strict=True))  # the next replay overwrites the buffer


class Graphs:
    """A graph for each shape of batch. They run one at a time, so they share one memory pool."""

    def __init__(self, gan: GAN) -> None:
        self.gan, self.stream = gan, torch.cuda.Stream(gan.device)
        self._checked: set[Any] = set()
        self._graphs: dict[Any, Graph] = {}

    def forget(self) -> None:
        """A new stage runs other kernels, and may need new moments. So its graphs are checked anew."""
        self._checked.clear()
        self.release()

    def release(self) -> None:
        """Free the pool, which nothing else can use. The graphs are captured again when they are next needed."""
        self._graphs.clear()
        torch.cuda.empty_cache()

    def step(self, batch: Any, step: int) -> Metrics | None:
        """Take the step as a CUDA graph. If that fails, return None, with nothing changed."""
        gan = self.gan
        try:
            return self._checked_step(batch, step)
        except RuntimeError as error:
            warn(f"training goes on without CUDA graphs, which failed in step {step + 1:,}: {error}")
        for optimizer in gan.optimizers:
            optimizer.discard_gradients()
        if gan.scaler.is_enabled():  # reset it, so that the eager retry may unscale the gradients again
            gan.scaler._per_optimizer_states.clear()
        self.release()
        return None

    def _checked_step(self, batch: Any, step: int) -> Metrics:
        """The first step of each shape is also taken eagerly, and the two results are compared."""
        key = self.gan.plan, *(tensor.shape for tensor in tree_leaves(batch))
        if key in self._checked:
            return self._replay(key, batch, step)
        self.release()
        start = {tensor: tensor.detach().to("cpu", copy=True) for tensor in self._state()}
        scale = self.gan.scaler.state_dict()
        try:
            expected = self._eager(batch, step), self._update_since(start)
            self._restore(start, scale)
            metrics = self._replay(key, batch, step)
            _compare(metrics, self._update_since(start), *expected)
        except RuntimeError:
            self._restore(start, scale)
            raise
        self._checked.add(key)
        return metrics

    def _eager(self, batch: Any, step: int) -> Metrics:
        """This also lets cuDNN autotune and Adam allocate its moments, which a capture must not do."""
        torch.cuda.synchronize(self.gan.device)
        try:
            with torch.cuda.stream(self.stream):
                return train_step(self.gan, self.gan.prepare(batch, step), self.gan.phase, {})
        finally:
            torch.cuda.synchronize(self.gan.device)  # after an error too, since the caller restores the weights

    def _replay(self, key: Any, batch: Any, step: int) -> Metrics:
        if key not in self._graphs:
            pool = next((each.graph.pool() for each in self._graphs.values()), None)
            self._graphs[key] = Graph(self.gan, batch, pool, self.stream)
        return self._graphs[key].replay(batch, partial(self.gan.seed, step))

    def _state(self) -> list[Tensor]:
        networks, optimizers = (self.gan.task, self.gan.discriminators), self.gan.optimizers
        moments = [
            each for optimizer in optimizers for state in optimizer.state_dict().values() for each in state.values()
        ]
        return [*moments, *(each for network in networks for each in network.state_dict(keep_vars=True).values())]

    @torch.no_grad()
    def _restore(self, start: dict[Tensor, Tensor], scale: dict[str, Any]) -> None:
        for tensor in self._state():
            tensor.copy_(start.get(tensor, torch.zeros(())))  # moments that were allocated since begin at zero
        self.gan.scaler.load_state_dict(scale)

    def _update_since(self, start: dict[Tensor, Tensor]) -> list[Tensor]:
        """How each optimiser's weights have changed, on the host."""
        changes = (
            [weight.detach().cpu() - start[weight] for weight in each.parameters] for each in self.gan.optimizers
        )
        return [torch.cat([change.flatten() for change in each]) for each in changes]


def _compare(metrics: Metrics, updates: list[Tensor], eager_metrics: Metrics, eager_updates: list[Tensor]) -> None:
    for name, value in metrics.items():
        replayed, eager = value.cpu(), eager_metrics[name].cpu()
        if not replayed.isclose(eager, METRIC_TOLERANCE, 0.02, equal_nan=True):
            raise RuntimeError(f"{name} is {replayed:.4g} in the replay, but {eager:.4g} in an eager step")
    for update, expected in zip(updates, eager_updates, strict=True):
        if (update - expected).norm() > UPDATE_TOLERANCE * expected.norm():
            raise RuntimeError("the replay and an eager step gave different weight updates")
