"""A signal's handler runs during a long call of the engine, and its exception ends the call."""

import signal
import sys

import pytest
import torch
from engine_checks import ran_natively
from tiny_decoders import cache_of, ids, pair

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
ENDLESS = 400_000  # tokens, whose attention takes minutes


@pytest.fixture
def alarm():
    def start(handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)

    before, threads = signal.getsignal(signal.SIGALRM), torch.get_num_threads()
    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("family", "threads"), [("llama", 1), ("llama", 3), ("qwen3_5_text", 3)])
def test_ctrl_c_ends_a_call_and_leaves_its_cache_as_it_was(alarm, family, threads):
    (native, _), x = pair(family, "", "int8-dynamic"), ids(1, 30)
    cache, calls = cache_of(native(x[:, :20])), []

    def handler(number, frame):
        """Lets three signals pass. Pending ones merge, so a fourth shows that handlers run while the engine does."""
        if frame.f_code.co_name == "_run" and "arena" in frame.f_locals:
            calls.append(number)
            if len(calls) == 4:
                raise KeyboardInterrupt

    torch.set_num_threads(threads)
    alarm(handler)
    with pytest.raises(KeyboardInterrupt):
        native(ids(1, ENDLESS), cache=cache)
    assert torch.equal(native(x[:, 20:], cache=cache)[0], native(x)[0][:, 20:]) and ran_natively(native)
