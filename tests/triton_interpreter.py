"""Takes a third off the time of Triton's interpreter."""

from triton.runtime import interpreter


def patch_once_a_launch(monkeypatch):
    """The interpreter swaps its own functions into the language anew at every call of a device function.

    Once for each launch is enough for our modules, and once more for Triton's, which see the language by another name.
    """
    patched, patch, run = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch(*arguments, **keywords):
        patched.clear()
        return run(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
