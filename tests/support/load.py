import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.http import HELLO, text_of
from tests.support.waiting import wait_for


@contextmanager
def under_load(site, model, clients=4, **request):
    """Yields the answers so far, and raises at the end if any request failed."""
    answers, enough = [], threading.Event()

    def keep_asking():
        client = site.client()
        while not enough.is_set():
            answers.append(
                text_of(client.chat.completions.create(model=model, messages=HELLO, stream=True, **request))
            )

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            wait_for(lambda: len(answers) > 4 or any(client.done() for client in asking))
            yield answers
        finally:
            enough.set()
        for client in asking:
            client.result()
