"""What a voice says for a symbol that its transcripts never had: the nearest one that it was trained on."""
# ruff: noqa: RUF001

from collections.abc import Collection

# Each entry is a symbol and its neighbours, the nearest first. The phonemes go by place, manner and voicing.
MARKS = "?. !. .! …. ;, :, ,; —, –— ？?。 ！!。 。. ؟? ，,、 、， ،, ’' '’"
PHONEMES = (
    "pb bp td dt kɡ ɡk ʈt ɖd ck ɟɡ qk ɢɡ ʔht ʡʔ ɓb ɗd ʄɟ ɠɡ ʛɢ ʦts "
    "mn ɱm nm ɳn ɲn ŋn ɴŋ "
    "ɸf βvb fvp vwf θft ðdv sz zs ʃɕs ʒʑʃ ʂʃ ʐʒ ɕʃ ʑʒ çxʃ ʝj xχkh ɣɡx χx ʁrɣ ħh ʕʔ hɦx ɦh ɧʃ ɬlʃ ɮlʒ ʜħ ʢʕ "
    "rɾɹʁ ɾrɹd ɹrɾ ɻɹ ɽɾ ɺɾ ʀʁr ʙb lɫ ɫl ɭl ʎlj ʟl ji wʋuv ʍw ʋvw ⱱv ɥwj ɰw "
    "iɪ ɪie yʏui ʏy ɨɪ ᵻɪ ʉu ɯɨu uʊo ʊu eɛɪ ɛeæ εɛ øœe œøɛ ɶœ ɘə ɵəo ɤəo oɔʊ ɔoɒ ɒɔɑ "
    "əɐɛ ɚɜə ɝɜ ɜə ɞɜ ʌɐə ɐʌa æaɛ aɑæɐ ɑa ˌˈ ˑː"
)


def substitutes(known: Collection[str], phonemes: bool) -> dict[str, str]:
    """For each symbol that is not `known`, the nearest that is. Letters have no neighbours, and nor do diacritics."""
    neighbours = {entry[0]: entry[1:] for entry in f"{MARKS} {PHONEMES if phonemes else ''}".split()}
    found = {}
    for symbol in neighbours:
        reached = [symbol]
        for each in reached:  # a breadth-first search
            reached += [other for other in neighbours.get(each, "") if other not in reached]
        if symbol not in known and (nearest := next((each for each in reached if each in known), None)):
            found[symbol] = nearest
    return found
