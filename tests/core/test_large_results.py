import time

import pytest
from psycopg.adapt import Loader

from agensgraph_pool import Deadline, errors


class SlowLoader(Loader):
    def load(self, data):
        time.sleep(0.0001)


def test_decoding_a_large_result_ends_by_the_deadline(keeping, dsn):
    pool, began = keeping.open(dsn), time.monotonic()
    with pytest.raises(errors.DeadlineExceeded, match="being decoded"):
        with pool.connection(deadline=Deadline(3)) as conn:
            conn.adapters.register_loader("int4", SlowLoader)
            conn.execute_query("SELECT generate_series(1, 200000)")
    assert time.monotonic() - began < 15
