"""Makes a site of pages that are written to be read in the repository. MkDocs calls the `on_` functions."""

import inspect
import pathlib
import re

from mkdocs.structure.files import File

import ppl

DOCS = pathlib.Path(__file__).resolve().parent


def on_files(files, config):
    """The README is the home page."""
    readme = (DOCS.parent / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))


def full_api():
    yield "# API"
    for module in (ppl, ppl.random, ppl.infer):
        yield f"## `{module.__name__}`"
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            if not callable(value):  # a table, which its class describes
                yield f"### `{name}`\n\n{inspect.getdoc(value)}"
            elif value.__name__ == name:
                yield f"::: {value.__module__}.{name}"
            else:
                yield f"### `{name}`\n\nShort for `{value.__name__}`."


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        return "\n\n".join(full_api())

    def link(match):
        """The site does not hold the rest of the repository."""
        path = ((DOCS.parent if page.is_homepage else DOCS) / match[2]).resolve()
        return match[1] if path.exists() and DOCS not in path.parents else match[0]

    markdown = re.sub(r"\[([^]\n]+)\]\(([\w./-]+)\)", link, markdown)
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)  # only GitHub needs it
