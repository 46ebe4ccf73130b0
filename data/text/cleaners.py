"""Cleaning text before it becomes symbols: the language's rules for case, and the cleaners of imported voices."""

import re
import unicodedata

from tenuto.data.text.phonemes import add_arabic_vowels
from tenuto.data.text.vocabulary import TextConfig, TextError, Vocabulary, has_dotless_i, language_family, list_symbols
from tenuto.runtime.messages import extra

ENGLISH_TITLES = (  # as Coqui and VITS expand them
    "mrs=misess mr=mister dr=doctor st=saint co=company jr=junior maj=major gen=general drs=doctors rev=reverend "
    "lt=lieutenant hon=honorable sgt=sergeant capt=captain esq=esquire ltd=limited col=colonel ft=fort"
)
SUBSTITUTIONS: dict[str, dict[str, str]] = {  # each cleaner's patterns and their replacements, in order
    "english_titles": {rf"(?i)\b{short}\.": word for short, word in re.findall(r"(\w+)=(\w+)", ENGLISH_TITLES)},
    "english_and": {"&": " and "},
    "french_and": {"&": " et "},
    "portuguese_and": {"&": " e "},
    "coqui_punctuation": {"[;:]": ",", "-": " ", r'[<>()\[\]"]': "", " +": " "},
    "turkish_case": {"I": "\u0131", "\u0130": "i"},
    "romanian_cedilla": {"\u021b": "\u0163"},
}


def clean(text: str, language: str, config: TextConfig, vocabulary: Vocabulary | None) -> str:
    """Rewrite tidy text as the voice's training did. `vocabulary` is None for a voice that starts from scratch."""
    dotless = vocabulary.has_dotless_i(language) if vocabulary else has_dotless_i(language)
    case = ["turkish_case"] if dotless and config.lowercase and config.symbols == "characters" else []
    for name in case + (vocabulary.cleaners if vocabulary else []):
        text = _apply(name, text, language, vocabulary.symbols if vocabulary else {})
    return text


def _apply(name: str, text: str, language: str, symbols: dict[str, int]) -> str:
    match name:
        case "lowercase":
            return text.lower()
        case "ascii" if not text.isascii():
            return str(extra("unidecode", "phonemes").unidecode(text))
        case "transformers":  # VitsTokenizer's `normalize`. Unknown letters and digits stay, so that they are reported
            lower = "".join(each if each in symbols else each.lower() for each in text)
            return "".join(each for each in lower if each in symbols or unicodedata.category(each)[0] != "P").strip()
        case "uroman" if foreign := [each for each in text if each.isalpha() and not each.isascii()]:
            if unknown := set(foreign) - symbols.keys():
                raise TextError(f"This voice needs romanised text, so run uroman on it. It has {list_symbols(unknown)}")
        case "arabic_vowels" if language_family(language) == "ar":
            return add_arabic_vowels(text)
    for pattern, replacement in SUBSTITUTIONS.get(name, {}).items():
        text = re.sub(pattern, replacement, text)
    return text
