"""Choosing best.pt from the validation metrics, and the verdict on a run."""

import math

from tenuto.checkpoints.best import MEL_MARGIN, MOS_FLOOR
from tenuto.checkpoints.progress import Progress
from tenuto.config.schema import Config
from tenuto.evaluation.metrics import INSTALL_RESEMBLYZER
from tenuto.runtime.messages import TenutoError, note

UNINTELLIGIBLE, UNCLEAR = 0.5, 0.2  # word error rates. whisper-tiny makes about 0.05 on clear English


def choose_metric(progress: Progress, available: str, config: Config) -> None:
    """best.pt follows the `available` metric. A run does not fall back on val/mel only because an extra is missing."""
    if progress.best_by == available:
        return
    wanted = "val/score" if config.is_voice else "val/mos"
    is_turned_off = config.train.mos is False or (config.is_voice and not config.train.score_sentences)
    if progress.best_by == wanted and not is_turned_off:
        resemblyzer = f" && {INSTALL_RESEMBLYZER}" * (wanted == "val/score")
        raise TenutoError(
            f"This run chooses best.pt by {wanted}, which cannot be computed here. Run `pip install distillmos"
            f"{resemblyzer}`, or set train.mos=false to choose it by val/mel."
        )
    if progress.best is not None:
        note(f"best.pt followed {progress.best_by}. It will be scored again, and follow {available} from here on.")
        progress.forget_scores()
    progress.best_by = available


def record_scores(progress: Progress, metrics: dict[str, float], step: int, is_voice: bool) -> bool:
    """If the weights of this step are the best so far, note their scores in `progress` and return true."""
    if not all(map(math.isfinite, metrics.values())):
        return False
    mel, mos = metrics["val/mel"], None if progress.best_by == "val/mel" else metrics.get(progress.best_by, MOS_FLOOR)
    if mos is not None and step == 0 and not progress.base:
        mos = min(mos, MOS_FLOOR)  # an untrained generator's noise can score above the floor
    if progress.best is None:
        is_best = True
    elif is_voice and mos is None:
        # Copy synthesis does not use the text encoder, the flow or the durations, so it cannot show what they have
        # learnt. It only shows a collapse, and otherwise the later weights are taken.
        is_best = mel <= MEL_MARGIN * progress.best
    else:
        is_best = _rank(mel, mos) > _rank(progress.best, progress.best_score)
    if is_best:
        progress.best, progress.best_score = mel, mos
    return is_best


def verdict(final: dict[str, float], is_voice: bool) -> str:
    """What the last validation says of the model, in plain words."""
    findings = []
    if (errors := final.get("val/wer")) is not None:
        clarity = "unintelligible" if errors > UNINTELLIGIBLE else "unclear" if errors > UNCLEAR else "clear"
        findings.append(f"Its speech is {clarity}: Whisper gets {errors:.0%} of the words wrong.")
        if errors > UNINTELLIGIBLE:
            findings.append("Check the language and the transcripts. For a language with no base, train vits_quick.")
    elif is_voice:
        findings.append("Whether it can be understood was not measured, so listen to samples/.")
    if (mos := final.get("val/tts_mos" if is_voice else "val/mos")) is not None:
        sound = "bad" if mos < MOS_FLOOR else "rough" if mos < 3.5 else "fair" if mos < 4 else "good"
        findings.append(f"It sounds {sound}: its predicted MOS is {mos:.1f} out of 5.")
    elif not is_voice:
        findings.append("How it sounds was not measured, so listen to samples/.")
    if "val/similarity" in final:
        findings.append(f"Its sentences have a similarity of {final['val/similarity']:.2f} to the speaker.")
    return " ".join(findings)


def _rank(mel: float, mos: float | None) -> tuple[float, float]:
    """Higher is better. The mel error decides when there is no MOS above the floor."""
    return max(mos or 0, MOS_FLOOR), -mel
