import gevent
import pytest

from webhook.kube.client import ApiError
from webhook.kube.informer import prefetch_pages


def test_prefetch_is_one_page_ahead_and_raises_in_order(capsys):
    fetched, consumed = [], []

    def generate_pages():
        for number in range(3):
            fetched.append(number)
            yield number
        raise ApiError(410, "expired")

    def consume_pages():
        for page in prefetch_pages(generate_pages()):
            gevent.sleep(0.01)
            consumed.append((page, fetched[-1]))

    with pytest.raises(ApiError, match="expired"):
        consume_pages()
    assert consumed == [(0, 1), (1, 2), (2, 2)]
    assert capsys.readouterr().err == ""
