"""Builds the index of the labels' names from what the training documents show. Its weights are fitted later."""

from collections.abc import Sequence

import numpy as np

from tae_fast.classify.data.documents import Texts
from tae_fast.classify.data.lists import Lists, offsets_of, places_of
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.scoring.name_index import FEATURES, SEPARATOR, NameIndex, terms_of
from tae_fast.classify.storage.format import Description

# By kind, the share of a name that a text must have. A partial match can confirm the network, but proves little alone.
MIN_COVERS = 0.75, 0.4
SHARE_STEP = 1 / 1024  # Multiples of this sum exactly, so C++ and NumPy agree on whether a name matches.
COMMON_IDF = 3.0  # A word that more than about one text in twenty has is worth less of a name.
NEVER = 2.0  # No name reaches this cover.
MIN_RECALL = 0.1  # With less, the check digit of a code that no text has would come to stand for the whole code.
MIN_LIFT = 0.03  # Names are worth trying if a text covers those of its labels by this much more than chance would.
PRIOR_DOCUMENTS = 2  # A word's recall starts at the mean of all words, as if from so many documents.


def index_names(
    model: Description, vocabulary: Vocabulary, texts: Texts, texts_labels: list[list[str]], training: np.ndarray
) -> NameIndex | None:
    """None if there is nothing to match. Of the corpus's `texts`, only those at the places `training` are counted.

    A label that was given no name is its own, except that the paper's recipe, like the paper, uses no names unasked.
    """
    labels, given = model.labels(), model.label_names
    if model.settings.recipe == "paper" and not given:
        return None
    truth = Lists.number(map(texts_labels.__getitem__, training.tolist()), labels)[0]
    each_label = [given.get(label, [label]) for label in labels]
    names = Texts.of(vocabulary.split(name.replace("_", " "))[0] for each in each_label for name in each)
    if not names.words:
        return None
    name_offsets = offsets_of(np.array([len(each) for each in each_label]))
    columns = np.arange(len(labels)).repeat(np.diff(name_offsets))

    stems_of_words, wholes_of_words = terms_of(names.words)
    terms = sorted({*stems_of_words, *wholes_of_words})
    numbers = {term: number for number, term in enumerate(terms)}

    def numbered(some: list[str], tokens: Lists) -> np.ndarray:
        return np.array([numbers.get(term, -1) for term in some], np.int32)[tokens.values]

    stems = Lists(numbered(stems_of_words, names.tokens), names.tokens.offsets)
    words = texts.bags[0][training]
    in_texts = numbered(terms_of(texts.words)[0], words)
    bags = Lists(in_texts, words.offsets).where(in_texts >= 0).distinct()[0]
    idf, name_idf = _idf(bags, len(terms)), _idf(stems.distinct()[0], len(terms))

    true_words, is_present = _words_of_true_names(stems, name_offsets, truth, bags)
    true_stems = stems.values[true_words]

    # A word deserves a large share of its name if it sets the name apart, and if texts use it where the label is true.
    # So "unspecified" counts for little, and so do the words of a language that the texts are not in.
    recall = np.maximum(_recall(true_stems, is_present, len(terms)), MIN_RECALL)
    worth = (name_idf * recall * np.minimum(idf, COMMON_IDF))[stems.values]
    shares = np.rint(worth / np.bincount(stems.owners, worth)[stems.owners] / SHARE_STEP) * SHARE_STEP

    # Where the labels are codes, the lift shows it at once, and spares training a search on the validation documents.
    true_shares, by_chance = shares[true_words], np.exp(-idf[true_stems])
    lift = true_shares @ (is_present - by_chance) / max(1, true_shares.sum())
    min_covers = MIN_COVERS if lift >= MIN_LIFT else (MIN_COVERS[0], NEVER)

    # An unnamed label that only validation documents have is still the network's to learn.
    learned = (np.bincount(truth.values, minlength=len(labels)) > 0) | [label not in given for label in labels]
    index = NameIndex(
        terms=np.frombuffer(SEPARATOR.join(terms).encode(), np.uint8),
        idf=idf.astype(np.float32),
        name_idf=name_idf.astype(np.float32),
        columns=columns.astype(np.int32),
        kinds=learned[columns].astype(np.int32),
        offsets=stems.offsets.astype(np.int32),
        stems=stems.values,
        wholes=numbered(wholes_of_words, names.tokens),
        shares=shares.astype(np.float32),
        posting_offsets=np.empty(0),
        postings=np.empty(0),
        min_covers=np.empty(0),
        weights=np.zeros((2, len(FEATURES)), np.float32),
        damping=np.zeros(1, np.float32),
        floor=np.zeros(1, np.float32),
        mean_length=np.array([max(1, texts.tokens.lengths.mean())], np.float32),
    )
    return with_min_covers(index, min_covers)


def _idf(bags: Lists, terms: int) -> np.ndarray:
    """Each term's inverse document frequency, which is above 0 even if every bag has the term."""
    return np.log((len(bags) + 1) / (np.bincount(bags.values, minlength=terms) + 0.5))


def _words_of_true_names(
    stems: Lists, name_offsets: np.ndarray, truth: Lists, bags: Lists
) -> tuple[np.ndarray, np.ndarray]:
    """For each word of each name of each document's labels: its place in `stems`, and whether the document has it.

    `name_offsets` says where each label's names begin, and `bags` holds each document's distinct stems, rising.
    """
    names, by_label = places_of(name_offsets, truth.values)
    words, by_name = places_of(stems.offsets, names)
    documents = truth.owners.repeat(np.diff(by_label)).repeat(np.diff(by_name))
    present = np.append(bags.owners << 32 | bags.values, np.iinfo(np.int64).max)
    wanted = documents << 32 | stems.values[words]
    return words, present[present.searchsorted(wanted)] == wanted


def _recall(stems: np.ndarray, is_present: np.ndarray, terms: int) -> np.ndarray:
    """For each term, how often a text has it, given that it is in a name of one of the text's labels.

    `stems` are those of the names of all texts' labels, and `is_present` says whether that text has each.
    """
    hits, tries = np.bincount(stems, is_present, terms), np.bincount(stems, minlength=terms)
    mean = ((hits / np.maximum(tries, 1)).sum() + 1) / (np.count_nonzero(tries) + 2)
    return (hits + PRIOR_DOCUMENTS * mean) / (tries + PRIOR_DOCUMENTS)


def with_min_covers(index: NameIndex, min_covers: Sequence[float]) -> NameIndex | None:
    """The index with postings that find every name whose cover reaches its kind's minimum. None if no name can.

    A name is not listed under its lightest words, as far as those cannot reach the minimum together. They are the
    common ones, so this spares a text most of the names that it would otherwise try.
    """
    least, owners = np.array(min_covers, np.float32), Lists(index.stems, index.offsets).owners
    order = np.lexsort((index.shares, owners))
    sums = offsets_of(index.shares[order].astype(float))
    listed = order[sums[1:] - sums[index.offsets[owners]] >= least[index.kinds[owners]]]
    if not listed.size:
        return None
    listed = listed[index.stems[listed].argsort(kind="stable")]
    posting_offsets = offsets_of(np.bincount(index.stems[listed], minlength=len(index.idf)))
    return index._replace(
        posting_offsets=posting_offsets.astype(np.int32), postings=owners[listed].astype(np.int32), min_covers=least
    )
