"""What a trained byte model's card says that it is for. None of its data is quoted, since a card is published."""

from collections import Counter

from triptych.byte_lm.corpus import ByteCorpus
from triptych.files.text import format_suffix
from triptych.hub.cards import Purpose, as_code, as_text, data_name

MOST_FILE_KINDS = 5
# A model of logs or genomes cannot continue a story. Given no prompt, any model writes what it was trained on.
EXAMPLE_SWAPS = {'"Once upon a time", max_new_tokens=24': '"", max_new_tokens=48'}


def purpose_of(corpus: ByteCorpus) -> Purpose:
    sizes = Counter[str]()
    for file in corpus.files:
        sizes[format_suffix(file.path)] += file.size
    if len(corpus.files) == 1:
        subject = described = as_text(data_name(corpus.files[0].path))
    else:
        largest = sizes.most_common(MOST_FILE_KINDS)
        shares = (f"{size / corpus.bytes:.0%} {as_code(kind) if kind else 'with no suffix'}" for kind, size in largest)
        described = f"{len(corpus.files):,} files (by size, {', '.join(shares)})"
        main_kind, main_size = largest[0]
        subject = f"{as_text(main_kind)} files" if main_kind and 2 * main_size > corpus.bytes else "mixed files"
    summary = (
        f"This one was last trained on {described}, so it continues and scores data of that kind. The first example "
        "below gives it no prompt, to show what it has learned. A prompt should look like that data."
    )
    return Purpose(f"Nested byte Mamba-2 for {subject}", summary, swaps=EXAMPLE_SWAPS)
