"""The table in docs/memory.md: what `tenuto plan RECIPE --device cuda --memory SIZE` answers for each recipe."""

import time

from tenuto.cli.plan import plan
from tenuto.configs import BUILT_IN
from tenuto.runtime.messages import stdout

SIZES = ("6GB", "16GB", "24GB")

if __name__ == "__main__":
    stdout.quiet, slowest = True, 0.0
    for recipe in BUILT_IN:
        start, cells = time.process_time(), []
        for size in SIZES:
            answer = plan(recipe, [], [], size, "cuda")
            rows, checkpointing = answer["plan"]["rows"] or "all", answer["plan"]["checkpointing"]
            cells.append(f"{rows}{', c' * checkpointing}: {answer['peak_mib'] / 1024:.1f}")
        slowest = max(slowest, time.process_time() - start)
        print(
            f"| `{recipe}` | {answer['batch_size']} | {' | '.join(cells)} | {answer['least_mib'] / 1024:.2f} |",
            flush=True,
        )
    print(f"The slowest recipe's three answers took {slowest:.0f} CPU seconds.")
