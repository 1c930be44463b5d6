import pytest

from classify.paths import TINY
from classify.server.serving import serving
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import read_corpus


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """A model with label names, one of which is markup, and with more labels than an answer may hold."""
    corpus, path = read_corpus(TINY), tmp_path_factory.mktemp("served") / "model"
    labels = [[*each, *(f"rare{row}x{n}" for n in range(12))] for row, each in enumerate(corpus.labels)]
    names = {"weather": ["Rain & shine", "climate"], "sport": ["<img src=x><script>document.title='ran'</script>"]}
    fit(corpus.texts, labels, label_names=names, embedding_dim=32, topics=4, epochs=10, progress=False).save(path)
    return path


@pytest.fixture(scope="package")
def server(folder):
    with serving(folder) as running:
        yield running
