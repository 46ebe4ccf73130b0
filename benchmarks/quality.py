"""How far `vocoder_small` gets in ten minutes on a CPU, adversarial steps included, beside Griffin-Lim.

Every fourth clip is held out. The model is scored as the recipe has it, and again without its refinements.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import data_parser, metrics, peak_mib, verdict
from tenuto.data.lists import find_recordings


def compare(run: Path, held_out: Path, scratch: Path) -> bool:
    import torch  # only now: a child's recorded peak starts from its parent's size

    from tenuto.evaluation.evaluate import evaluate
    from tenuto.evaluation.report import print_table

    content = torch.load(run / "checkpoints/final.pt")
    content["config"]["model"]["refinements"] = 0
    torch.save(content, scratch / "unrefined.pt")
    results = evaluate([str(run), str(scratch / "unrefined.pt")], [str(held_out)], None, "none", "cpu", False)
    print_table(results)
    ours, unrefined, floor = (model["metrics"] for model in results.to_dict()["models"][-3:])
    gains = [ours[name]["mean"] - floor[name]["mean"] for name in ("mel_l1", "stoi", "pesq")]
    ahead = gains[0] < 0 < min(gains[1:])
    print(
        "beside Griffin-Lim, mel L1 {:+.3f}, STOI {:+.3f}, PESQ {:+.2f}:".format(*gains), "met" if ahead else "MISSED"
    )
    return verdict("held-out log-mel L1 of the network alone", unrefined["mel_l1"]["mean"], 0.25) and ahead


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--out", type=Path, help="keep the run in this new folder")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run, held_out = args.out or Path(scratch, "run"), Path(scratch, "held_out")
        held_out.mkdir()
        for entry in list(find_recordings(args.data))[::4]:
            (held_out / entry.path.name).symlink_to(entry.path.resolve())
        options = ["--validation", held_out, "--out", run, "--time", "10m"]
        peak = peak_mib("train", "vocoder_small", "--data", args.data, *options)
        adversarial = metrics(run, "loss/adversarial")
        for line in metrics(run, "val/mel"):
            print(f"step {line['step']:>5}  val/mel {line['val/mel']:.3f}")
        print(f"peak resident memory {peak:,.0f} MiB")
        print(f"adversarial losses from step {adversarial[0]['step']}" if adversarial else "no adversarial step")
        return compare(run, held_out, Path(scratch)) and bool(adversarial)


if __name__ == "__main__":
    sys.exit(not main())
