"""The server's page: a form for a text, and below it what `explain` shows. It is plain HTML, with no script."""

from urllib.parse import unquote_plus

from tae_fast.classify import explain
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.errors import InputError
from tae_fast.classify.shading import as_html

TITLE = "Label a text"
STYLE = """
form { grid-column: 1 / -1; display: grid; gap: .5rem; justify-items: start; padding-bottom: 1rem;
  border-bottom: 1px solid #ccc }
form label { padding: 0 }
textarea { font: inherit; width: 100%; box-sizing: border-box; padding: .5rem; resize: vertical }
button { font: inherit; padding: .3rem 1.2rem }
form p { margin: 0; color: #b3261e }
"""
# A browser drops one line feed after <textarea>, so the form gives it one that is not the text's.
FORM = """<form method="post">
<h1><label for="input">{title}</label></h1>
<textarea id="input" name="text" rows="5" dir="auto" spellcheck="false" placeholder="Paste a text here" required>
{text}</textarea>
<button>Show its labels</button>
{problem}
</form>
"""


def submitted_text(body: bytes) -> str:
    """The form's one field. A browser sends each line feed with a carriage return, which the text did not have."""
    return unquote_plus(body.decode(errors="replace").removeprefix("text=")).replace("\r\n", "\n")


def _form(text: str, problem: str = "") -> explain.Section:
    alert = f'<p role="alert">No answer: {as_html(problem)}.</p>' if problem else ""
    return explain.Section(FORM.format(title=TITLE, text=as_html(text), problem=alert), STYLE)


def without_answer(text: str = "", problem: str = "") -> str:
    return explain.document(TITLE, _form(text, problem))


def with_answer(classifier: Classifier, text: str) -> str:
    """A network without topics has no words to show, so it lists its labels alone."""
    if not text.strip():
        raise InputError("the text holds no word")
    show = explain.explanation if classifier.settings.has_topics else explain.ranking
    return explain.document(TITLE, _form(text), show(classifier, text))
