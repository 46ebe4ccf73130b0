"""Each trainer's format, laid out from the reference cases: it gives upstream's numbers, fine-tunes and exports."""

import argparse
import io
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import tenuto
from measure import metrics
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.synthetic import babble
from tenuto.export.write import export

sys.path.append(str(Path(__file__).parent.parent / "tests"))
standins, upstream = import_module("standins"), import_module("upstream")


def survives(name: str, folder: Path) -> bool:
    write, case, recipe, families = standins.FORMATS[name]
    base = write(folder / "base")
    upstream.assert_agrees(*standins.sound_of(tenuto.load(base, "cpu"), case))
    for clip in range(2):
        write_pieces(folder / f"clips/{clip}.wav", [babble(clip, 0.6)], 22050)
        (folder / f"clips/{clip}.txt").write_text("a dog.", encoding="utf-8")
    options = [
        f"discriminators.{new}.width=0.1" for new in load_recipe(recipe).discriminators.enabled.keys() - families
    ]
    options += ["data.segment=2560", "train.discriminator_warmup_steps=1", "train.log_every=1"]
    run = folder / "run"
    tenuto.train(recipe, folder / "clips", run, base=base, steps=3, batch_size=1, device="cpu", overrides=options)
    for suffix in ("safetensors", "onnx"):
        export(str(run), folder / f"exported.{suffix}")
    steps = metrics(run, "loss/adversarial")
    return len(steps) >= 2 and not any(line["skipped"] for line in steps)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(standins.FORMATS))
    met = []
    for name in parser.parse_args().formats:
        with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()) as told:
            met.append(survives(name, Path(scratch)))
        exported = next(line for line in told.getvalue().splitlines() if line.startswith("The graph"))
        print(
            f"{name}: upstream's numbers; {'took' if met[-1] else 'MISSED'} adversarial steps. {exported}", flush=True
        )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
