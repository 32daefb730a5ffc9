"""docs/api.md agrees with the source."""

import inspect

import mrcnn
from docs.tools import api_page


def test_the_page_is_current():
    page = api_page.PAGE.read_text(encoding="utf-8")
    assert page == api_page.current_page(), "Rewrite docs/api.md with: python -m docs.tools.api_page"


def test_the_page_has_every_public_name_and_the_arguments_that_python_sees():
    page = api_page.PAGE.read_text(encoding="utf-8")
    assert [name for name in mrcnn.__all__ if f'<a id="mrcnn.{name}"></a>' not in page] == []
    signature = inspect.signature(mrcnn.datasets.load)
    untyped = inspect.Signature([x.replace(annotation=x.empty) for x in signature.parameters.values()])
    assert f"`mrcnn.datasets.load{untyped}`" in page
