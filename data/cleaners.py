"""Cleaning text before it becomes symbols: the language's rules for case, and the cleaners of imported voices."""

from tenuto.data.text import TextConfig, Vocabulary, has_dotless_i


def clean(text: str, language: str, config: TextConfig, vocabulary: Vocabulary | None) -> str:
    """Rewrite tidy text as the voice's training did. `vocabulary` is None for a voice that starts from scratch."""
    dotless = vocabulary.has_dotless_i(language) if vocabulary else has_dotless_i(language)
    if dotless and config.lowercase and config.symbols == "characters":
        text = text.replace("I", "\u0131").replace("\u0130", "i")
    return text
