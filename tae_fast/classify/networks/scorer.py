"""Predicting with a torch network: any network on any device, and the one that is being trained."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify import devices
from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks import forks, restoring
from tae_fast.classify.networks.backbones import Convolutions
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.models import TAEXMLCNN, TAEClassifier
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.scoring.boosts import Boosts
from tae_fast.classify.scoring.plain import highest_boosted
from tae_fast.classify.scoring.scorer import Reasons, Top, Words
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage.format import Description

BAGS_IN_BATCH = 256  # Vanilla-TAE takes large batches, since the more texts there are, the more words they share.
TOKENS_IN_BATCH = 1 << 17  # A batch ends here, unless its one text is longer.


class NetworkScorer:
    """It shares the network's weights, and so follows further training."""

    texts_at_once = 4096  # The more texts are sorted by length together, the less padding their batches need.

    def __init__(self, network: WordNetwork, vocabulary: Vocabulary, settings: Settings) -> None:
        self.network, self.vocabulary, self.settings = network, vocabulary, settings
        forks.allow()

    @classmethod
    def restore(
        cls,
        description: Description,
        weights: Mapping[str, np.ndarray],
        device: str | torch.device | None,
        backend: str,
    ) -> "NetworkScorer":
        place = devices.choose(device, backend)
        vocabulary, network = restoring.restore(description, restoring.to_tensors(weights), backend)
        return cls(network.to(place), vocabulary, description.settings)

    @property
    def device(self) -> str:
        return str(self.network.head.weight.device)

    @property
    def bias(self) -> np.ndarray:
        return self.network.head.bias.detach().float().cpu().numpy()

    def weights(self) -> dict[str, np.ndarray]:
        return restoring.to_arrays(self.network.state_dict())

    def prepare(self) -> None:
        self.vocabulary.spell([])  # This builds the vocabulary's tables.

    def read(self, texts: list[Words]) -> tuple[Documents, list[int]]:
        """The network's input, and each text's count of listed words."""
        numbered = Texts.of(texts)
        convert = Documents.of if self.settings.reads_order else Documents.bags
        documents = convert(numbered, self.vocabulary, self.settings)
        return documents, numbered.count_listed(documents.spellings)

    def batches(self, documents: Documents) -> Iterator[tuple[np.ndarray, Batch]]:
        """Batches of like lengths, each with the places of its documents."""
        lengths = documents.tokens.lengths
        order = lengths.argsort(kind="stable")
        most = self.settings.batch_size if self.settings.reads_order else BAGS_IN_BATCH
        while len(order):
            count = max(1, int(lengths[order[:most]].cumsum().searchsorted(TOKENS_IN_BATCH)))
            chosen, order = order[:count], order[count:]
            yield chosen, Batch.of(documents, chosen)

    @torch.no_grad()
    def top(self, texts: list[Words], k: int, boosts: Boosts | None = None) -> Top:
        documents, listed = self.read(texts)
        logits, columns = np.empty((len(texts), k), np.float32), np.empty((len(texts), k), np.int64)
        for places, batch in self.batches(documents):
            if boosts is None:
                highest, labels = self.network.top(batch, k)
                logits[places], columns[places] = highest.float().cpu().numpy(), labels.cpu().numpy()
            else:
                every = self.network(batch).float().cpu().numpy()
                logits[places], columns[places] = highest_boosted(every, k, boosts.of_texts(places))
        return Top(logits, columns, listed)

    @torch.no_grad()
    def logits(self, texts: list[Words]) -> tuple[np.ndarray, list[int]]:
        documents, listed = self.read(texts)
        logits = np.empty((len(texts), self.network.head.out_features), np.float32)
        for places, batch in self.batches(documents):
            logits[places] = self.network(batch).float().cpu().numpy()
        return logits, listed

    def reasons(self, texts: list[Words], columns: list[list[int]]) -> list[Reasons]:
        network, (documents, _) = self.network, self.read(texts)
        assert isinstance(network, TAEClassifier)
        windows = Convolutions.windows if isinstance(network, TAEXMLCNN) else [1]
        found = {}
        for places, batch in self.batches(documents):
            asked = [columns[place] for place in places]
            for place, each_encoder in zip(places.tolist(), network.reasons(batch, asked), strict=True):
                first, last = documents.tokens.offsets[place : place + 2]
                firsts = (
                    np.arange(last - first) if documents.first_places is None else documents.first_places[first:last]
                )
                contributions, attention = (_sum_encoders(part, windows) for part in zip(*each_encoder, strict=True))
                known = documents.spellings.known[documents.tokens.values[first:last]]
                found[place] = Reasons(firsts, known, contributions, attention / len(windows))
        return [found[place] for place in range(len(texts))]


def _sum_encoders(values: Sequence[Tensor], windows: Sequence[int]) -> np.ndarray:
    """`values` has a matrix of [rows, tokens] for each encoder, whose states each stand for a window of words."""
    return reduce(torch.add, map(_spread_over_window, values, windows)).float().cpu().numpy()


def _spread_over_window(values: Tensor, window: int) -> Tensor:
    """The words of a window share the value of its state evenly. The last windows of a text are shorter."""
    if window == 1 or not values.numel():
        return values
    shares = values / torch.arange(values.shape[1], 0, -1, device=values.device).clamp(max=window)
    return torch.nn.functional.pad(shares, (window - 1, 0)).unfold(1, window, 1).sum(2)
