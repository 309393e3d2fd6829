import logging

import pytest


@pytest.fixture
def kvq_log():
    """What kvq logs. vLLM's loggers do not reach the root logger, where caplog listens."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("vllm.kvq")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
